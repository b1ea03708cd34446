"""Firecracker's API: HTTP on a unix socket. A general client would take longer than a restore does."""

import asyncio
import json
import re
import socket
from collections.abc import Callable, Mapping
from typing import Any

from aenv_cli.errors import AenvError, NoSpace

# A pause waits for the disks' requests, and a snapshot for a copy of all that has changed.
_TIMEOUT = 600
_MAX_REPLY = 1 << 16


class Refused(AenvError):
    """Firecracker has answered, with an error."""


class Api:
    def __init__(self, connect: Callable[[], socket.socket]) -> None:
        self._connect = connect
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._lock = asyncio.Lock()

    async def open(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        if self._streams is None:
            self._streams = await asyncio.open_unix_connection(sock=self._connect(), limit=_MAX_REPLY)
        return self._streams

    async def call(self, method: str, path: str, body: Mapping[str, object] | None = None) -> Any:
        failed = f"Firecracker's {method} {path} failed"
        async with self._lock:
            try:
                async with asyncio.timeout(_TIMEOUT):
                    status, reply = await self._exchange(method, path, body)
            except BaseException as error:
                self.close()  # The answer may still come, and would pass for the next request's.
                if isinstance(error, TimeoutError):
                    raise AenvError(f"{failed}: no answer in {_TIMEOUT} s") from None
                if isinstance(error, OSError | EOFError | ValueError | asyncio.LimitOverrunError):
                    raise AenvError(f"{failed}: it has exited, or does not speak its API") from error
                raise
        if status < 300:
            return reply
        cause = " ".join(str(reply.get("fault_message", status)).split())
        if "(os error 28)" in cause:
            raise NoSpace(f"{failed}: {cause}", hint="free some disk space, then try again")
        raise Refused(f"{failed}: {cause}", hint="run `aenv doctor`")

    async def _exchange(self, method: str, path: str, body: Mapping[str, object] | None) -> tuple[int, Any]:
        reader, writer = await self.open()
        data = b"" if body is None else json.dumps(body).encode()
        writer.write(f"{method} {path} HTTP/1.1\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
        head = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: *(\d+)", head)
        size = min(int(length[1]), _MAX_REPLY) if length else 0
        return int(head[9:12]), json.loads(await reader.readexactly(size)) if size else {}

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
            self._streams = None
