"""`GET /files`."""

import mimetypes
import posixpath
import re
from urllib.parse import quote

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aenv_cli.errors import AenvError
from aenv_cli.runtime.agent import FileReader
from aenv_cli.server.connection import cut_short
from aenv_cli.server.envd.call import Call
from aenv_cli.server.errors import json_response

# The files of /proc and /sys lie about their size. They are small, so a file's beginning is read first.
_BEGINNING = 64 << 10
_RANGE = re.compile(r"bytes=(?:(\d{1,18})-(\d{0,18})|-(\d{1,18}))", re.ASCII)


def _headers(path: str) -> dict[str, str]:
    name = posixpath.basename(path)
    kind, encoding = mimetypes.guess_type(f"/{name}")
    return {
        "content-type": kind if kind and not encoding else "application/octet-stream",
        "content-disposition": f"inline; filename*=UTF-8''{quote(name, errors='replace')}",
        "accept-ranges": "bytes",
        "access-control-allow-origin": "*",
        # A guest's page must not run as one of the API's own origin.
        "content-security-policy": "sandbox",
        "x-content-type-options": "nosniff",
    }


class Download:
    def __init__(self, call: Call) -> None:
        self._call = call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        call = self._call
        path = await call.resolve(call.request.query_params.get("path", ""))
        headers, status, offset, length = _headers(path), 200, 0, None
        if (wanted := _RANGE.fullmatch(call.request.headers.get("range", ""))) and (
            size := (await call.files.stat(path)).size
        ):
            first, last, tail = wanted.groups()
            offset = max(0, size - int(tail)) if tail else int(first)
            length = min(int(last or size), size - 1) + 1 - offset
            if length <= 0:
                refusal = {"code": 416, "message": f"the range lies outside the file's {size} bytes"}
                await json_response(refusal, 416, {"content-range": f"bytes */{size}"})(scope, receive, send)
                return
            status, headers["content-range"] = 206, f"bytes {offset}-{offset + length - 1}/{size}"
        async with call.files.reader(path, offset=offset, length=length) as reader:
            beginning = b""
            while len(beginning) <= _BEGINNING:
                if not (data := await anext(reader, b"")):
                    await Response(beginning, status, headers)(scope, receive, send)
                    return
                beginning += data
            # A file that grows meanwhile is sent as it was.
            length = length or (reader.size if reader.size > _BEGINNING else None)
            if length:
                headers["content-length"] = str(length)
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": status, "headers": raw})
            if scope["method"] == "HEAD" or await _send_rest(beginning, reader, length, send):
                await send({"type": "http.response.body"})
            else:
                cut_short(scope)


async def _send_rest(data: bytes, reader: FileReader, length: int | None, send: Send) -> bool:
    """Return whether the whole was sent."""
    while data:
        await send({"type": "http.response.body", "body": data[:length], "more_body": True})
        if length is not None and (length := length - len(data)) <= 0:
            return True
        try:
            data = await anext(reader, b"")
        except AenvError:
            return False
    return length is None
