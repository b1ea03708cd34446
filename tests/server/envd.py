"""envd's wire format with no SDK in between."""

import base64
from contextlib import contextmanager

from tests.support.sdks import envelope, messages_of

STREAM = {"Content-Type": "application/connect+json"}


class Envd:
    def __init__(self, server, created: dict | None = None):
        created = created or server.create()
        self.id, self.token = created["sandboxID"], created["envdAccessToken"]
        self.http = server.anyone
        self.headers = server.routed(self.id, token=self.token)

    def call(self, method: str, **message):
        return self.http.post(f"/{method}", json=message, headers=self.headers)

    @contextmanager
    def stream(self, method: str, message: dict, headers=None):
        headers = self.headers | STREAM | (headers or {})
        with self.http.stream("POST", f"/{method}", content=envelope(message), headers=headers) as response:
            assert response.status_code == 200, response.read()
            yield messages_of(response)

    def start(self, script: str, headers=None, **fields):
        process = {"cmd": "/bin/bash", "args": ["-l", "-c", script]}
        return self.stream("process.Process/Start", {"process": process, **fields}, headers)

    def run(self, script: str, headers=None) -> str:
        with self.start(script, headers) as messages:
            *events, end, last = messages
        assert (end["event"]["end"]["exitCode"], last) == (0, {})
        return b"".join(map(stdout_of, events)).decode()

    def upload(self, path: str, content, headers=None):
        headers = self.headers | {"Content-Type": "application/octet-stream"} | (headers or {})
        return self.http.post("/files", params={"path": path}, content=content, headers=headers)

    def download(self, path: str):
        return self.http.get("/files", params={"path": path}, headers=self.headers)


def stdout_of(message: dict) -> bytes:
    return base64.b64decode(message.get("event", {}).get("data", {}).get("stdout", ""))
