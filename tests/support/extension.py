"""An extension that notes its calls, and merges each patch into the parameters."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Extension(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.on_start = lambda body: None
        self.reset()

    def reset(self):
        self.calls, self.latest, self.running = [], {}, {}
        # By hook: a status and a body in place of the usual answer, or None to hang up.
        self.answers = {}

    def hooks_of(self, sandbox_id):
        return [hook for hook, body in self.calls if body["sandboxId"] == sandbox_id]

    def answer(self, hook, body):
        self.calls.append((hook, body))
        sandbox, usual = body["sandboxId"], {}
        if hook == "stop":
            del self.running[sandbox, body["sandboxInstanceId"]]
        elif hook == "patch-params":
            params = self.running[sandbox, self.latest[sandbox]]
            usual = {"customExtensionParams": params | body["patch"]}
        else:
            self.latest[sandbox] = body["sandboxInstanceId"]
            self.running[sandbox, self.latest[sandbox]] = body["customExtensionParams"]
            self.on_start(body)
        return self.answers.get(hook, (200, json.dumps(usual).encode()))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if answer := self.server.answer(self.path.removeprefix("/sandbox-hook/"), body):
            self.send_response(answer[0])
            self.end_headers()
            self.wfile.write(answer[1])

    def log_message(self, *_):
        pass


@contextmanager
def serving_extension():
    with Extension() as extension:
        threading.Thread(target=extension.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield extension
        finally:
            extension.shutdown()
