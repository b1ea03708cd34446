"""What a listener has not taken yet. It waits here, so that the process that wrote it need not."""

import asyncio
import os
import tempfile
from pathlib import Path
from typing import IO

from aenv_cli.errors import Busy
from aenv_cli.runtime.tasks import step

IN_MEMORY = 1 << 20
LIMIT = 256 << 20
# At the limit a listener must take this much in this time, or it is dropped.
CATCH_UP = 4 << 20
CATCH_UP_SECONDS = 5
_PIECE = 256 << 10


class Backlog:
    """A queue of bytes for one writer and one reader: the oldest in memory, the rest in a nameless file."""

    def __init__(self, folder: Path, limit: int = LIMIT, patience: float = CATCH_UP_SECONDS) -> None:
        self._folder = folder
        self._limit = limit
        self._patience = patience
        self._memory = bytearray()
        # The file is a ring of `limit` bytes. Both positions only grow.
        self._file: IO[bytes] | None = None
        self._start = self._end = 0
        self._ending: bytes | None = None
        self._filled = asyncio.Event()
        self._drained = asyncio.Event()

    async def put(self, data: bytes) -> None:
        """Queue all of `data`, or raise and queue none of it."""
        if self._end - self._start + len(data) > self._limit:
            await self._wait_for_room(max(len(data), min(CATCH_UP, self._limit)))
        if self._start == self._end and len(self._memory) < IN_MEMORY:
            self._memory += data
        else:
            with step("keep output for a slow listener"):
                self._spill(memoryview(data))
        self._filled.set()

    async def _wait_for_room(self, size: int) -> None:
        try:
            async with asyncio.timeout(self._patience):
                while self._end - self._start + size > self._limit:
                    self._drained.clear()
                    await self._drained.wait()
        except TimeoutError:
            raise Busy(
                f"this listener fell {self._limit >> 20} MiB behind and was dropped; the process goes on",
                hint="read the output as it comes, or send it to a file",
            ) from None

    def _spill(self, data: memoryview) -> None:
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        end = self._end
        while data:
            place = end % self._limit
            written = os.pwrite(self._file.fileno(), data[: self._limit - place], place)
            data, end = data[written:], end + written
        self._end = end

    def finish(self, ending: bytes) -> None:
        """`ending` comes last, and always fits."""
        self._ending = ending
        self._filled.set()

    async def take(self, seconds: float) -> tuple[bytes, bool]:
        """Return the next bytes and whether they are the last. After `seconds` of silence there are none."""
        if not self._memory and self._start == self._end and self._ending is None:
            self._filled.clear()
            timer = asyncio.get_running_loop().call_later(seconds, self._filled.set)
            try:
                await self._filled.wait()
            finally:
                timer.cancel()
        data = bytes(self._memory) or self._read_back()
        self._memory.clear()
        if self._ending is not None and self._start == self._end:
            return data + self._ending, True
        return data, False

    def _read_back(self) -> bytes:
        if not self._file:
            return b""
        place = self._start % self._limit
        data = os.pread(self._file.fileno(), min(_PIECE, self._end - self._start, self._limit - place), place)
        self._start += len(data)
        if self._start == self._end:
            self.close()
        self._drained.set()
        return data

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file, self._start, self._end = None, 0, 0
