"""QEMU's machine protocol: JSON lines on a socket."""

import asyncio
import json
from pathlib import Path
from typing import Any

from aenv_cli.errors import AenvError
from aenv_cli.runtime.vmm.process import connect

# `stop` waits for the disks' requests, and a lazy layer's read may wait for its store.
_TIMEOUT = 180


class Qmp:
    """Connects at the first command, because a start needs none."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._lock = asyncio.Lock()
        self._last_id = 0

    async def call(self, command: str, arguments: dict[str, object] | None = None) -> Any:
        async with self._lock:
            try:
                async with asyncio.timeout(_TIMEOUT):
                    return await self._call(command, arguments or {})
            except (OSError, ValueError) as error:
                self.close()
                cause = "no answer" if isinstance(error, TimeoutError) else error
                raise AenvError(f"QEMU's {command} failed: {cause}") from None

    async def _call(self, command: str, arguments: dict[str, object]) -> Any:
        if self._streams is None:
            self._streams = await asyncio.open_unix_connection(sock=connect(self._path), limit=1 << 20)
            self._streams[1].write(b'{"execute":"qmp_capabilities"}')
        reader, writer = self._streams
        self._last_id += 1
        writer.write(json.dumps({"execute": command, "arguments": arguments, "id": self._last_id}).encode())
        while line := await reader.readline():
            reply = json.loads(line)
            if reply.get("id") == self._last_id:
                if "error" in reply:
                    raise AenvError(f"QEMU's {command} failed: {reply['error']['desc']}")
                return reply["return"]
        raise ConnectionResetError("it has exited")

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
            self._streams = None
