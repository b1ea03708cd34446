"""The HTTP server that E2B's code interpreter SDKs talk to. It runs in the guest."""

import contextlib
import json
import os
import select
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from aenv_contexts import Context

BODY_LIMIT = 64 << 20
# The node sets it, to the sandbox's variables, only on a request that has the sandbox's token.
VARIABLES_HEADER = "X-Aenv-Variables"
_LANGUAGES = {"python": "python", "python3": "python", "bash": "bash", "sh": "bash"}

_contexts: dict[str, Context] = {}
_defaults: dict[str, Context] = {}
_making_default = threading.Lock()


class Refusal(Exception):
    """Its arguments are a status and a message."""


def _language(name: object) -> str:
    if language := _LANGUAGES.get(str(name or "python").strip().lower()):
        return language
    raise Refusal(400, f"this code interpreter runs python and bash, not {name}")


def _create(language: str, cwd: object = None) -> Context:
    if not os.path.isdir(folder := str(cwd or os.getcwd())):
        raise Refusal(400, f"{folder} is not a folder")
    context = Context(language, folder)
    _contexts[context.description["id"]] = context
    return context


def _default(language: str) -> Context:
    with _making_default:
        if language not in _defaults or _defaults[language].description["id"] not in _contexts:
            _defaults[language] = _create(language)
        return _defaults[language]


def _find(context_id: object) -> Context:
    if context := _contexts.get(str(context_id)):
        return context
    raise Refusal(404, f"context {context_id} was not found")


def _object(text: str | bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text or "{}"), dict):
            return value
    raise Refusal(400, "the request does not hold a JSON object")


def _variables(given: object) -> dict[str, str]:
    if isinstance(given, dict) and all(
        name and "=" not in name and isinstance(value, str) and "\0" not in name + value
        for name, value in given.items()
    ):
        return given
    raise Refusal(400, "env_vars must map names to texts")


class Handler(BaseHTTPRequestHandler):
    """A response ends with its connection, so none needs a length."""

    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: object) -> None:
        """Nobody reads the server's output."""

    def _handle(self) -> None:
        try:
            body = _object(self._body())
            if (self.command, self.path) == ("POST", "/execute"):
                self._execute(body)
            else:
                self._reply(200, self._manage(body))
        except Refusal as refusal:
            status, message = refusal.args
            self._reply(status, {"code": status, "message": message})

    do_GET = do_POST = do_DELETE = _handle

    def _body(self) -> bytes:
        body, is_chunked = b"", "Transfer-Encoding" in self.headers
        while (
            size := int(self.rfile.readline(), 16)
            if is_chunked
            else int(self.headers["Content-Length"] or 0) - len(body)
        ):
            if len(body) + size > BODY_LIMIT:
                raise Refusal(413, f"the request is over the limit of {BODY_LIMIT >> 20} MiB")
            if len(data := self.rfile.read(size)) < size:
                raise Refusal(400, "the request ended early")
            body += data
            self.rfile.read(2 * is_chunked)
        self.rfile.read(2 * is_chunked)
        return body

    def _manage(self, body: dict[str, Any]) -> object:
        match self.command, self.path.split("/")[1:]:
            case "GET", ["health"]:
                return "OK"
            case "GET", ["contexts"]:
                return [context.description for context in list(_contexts.values())]
            case "POST", ["contexts"]:
                return _create(_language(body.get("language")), body.get("cwd")).description
            case "POST", ["contexts", context_id, "restart"]:
                _find(context_id).restart()
            case "DELETE", ["contexts", context_id]:
                _find(context_id).close()
                _contexts.pop(context_id, None)
            case _:
                raise Refusal(404, f"there is no {self.command} {self.path}")
        return {}

    def _execute(self, body: dict[str, Any]) -> None:
        if VARIABLES_HEADER not in self.headers:
            raise Refusal(401, "the sandbox's access token is missing or wrong: send it as X-Access-Token")
        if not isinstance(code := body.get("code"), str):
            raise Refusal(400, "code must be a text")
        variables = (
            _variables(body.get("env_vars") or {}),
            _variables(_object(self.headers[VARIABLES_HEADER])),
        )
        context = (
            _find(body["context_id"]) if body.get("context_id") else _default(_language(body.get("language")))
        )
        self._begin(200, "application/x-ndjson")
        for message in context.execute(code, *variables, self._is_connected):
            with contextlib.suppress(OSError):  # The cell is read to its end, even if the caller has gone.
                self.wfile.write(f"{message}\n".encode())

    def _is_connected(self) -> bool:
        """The request has been read, so all that can still arrive is the connection's end."""
        return not select.select([self.connection], [], [], 0)[0]

    def _begin(self, status: int, media_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", media_type)
        self.end_headers()

    def _reply(self, status: int, value: object) -> None:
        self._begin(status, "application/json")
        self.wfile.write(json.dumps(value).encode())


if __name__ == "__main__":
    _default("python")
    ThreadingHTTPServer(("", int(sys.argv[1])), Handler).serve_forever()
