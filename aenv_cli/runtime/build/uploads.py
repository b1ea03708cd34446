"""The archives that builds copy from, kept as they were sent, under a key that the sender chose."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterable
from contextlib import suppress
from pathlib import Path

from aenv_cli.errors import InvalidInput
from aenv_cli.files import bytes_on_disk
from aenv_cli.runtime.projects import qualified
from aenv_cli.runtime.records import new_id
from aenv_cli.runtime.tasks import step

UPLOAD_LIMIT = 8 << 30
KEPT_SECONDS = 7 * 86400
# One that is older belongs to no build that is still being put together.
IN_USE_SECONDS = 3600
_STALL_SECONDS = 300


class Uploads:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Signs the links to upload with. They end with the node, as do the builds that they are for.
        self.secret = os.urandom(32)
        folder.mkdir(mode=0o700, exist_ok=True)
        for partial in folder.glob(".*"):
            partial.unlink()
        self.prune()

    def path(self, key: str) -> Path:
        if not re.fullmatch(r"[\w-]{1,128}", key, re.ASCII):
            raise InvalidInput(f"{key!r} is not a hash of files", hint="give up to 128 letters and digits")
        return self.folder / qualified(key)

    def has(self, key: str) -> bool:
        """Asking counts as a use, which keeps it for the build that follows."""
        try:
            os.utime(self.path(key))
        except FileNotFoundError:
            return False
        return True

    async def receive(self, key: str, chunks: AsyncIterable[bytes]) -> None:
        target, partial = self.path(key), self.folder / f".{new_id()}"
        self.prune()
        try:
            with step("store the build's files"), open(partial, "wb") as file:
                async with asyncio.timeout(_STALL_SECONDS) as stall:
                    async for chunk in chunks:
                        await asyncio.to_thread(file.write, chunk)
                        stall.reschedule(asyncio.get_running_loop().time() + _STALL_SECONDS)
                file.flush()
                await asyncio.to_thread(os.fsync, file.fileno())
                partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    async def disk_use(self, project: str) -> int:
        return sum(map(bytes_on_disk, self.folder.glob(qualified("*", project))))

    def discard(self, key: str) -> None:
        self.path(key).unlink(missing_ok=True)

    def prune(self, unused_for: float = KEPT_SECONDS) -> int:
        """Return the bytes that were freed."""
        freed = 0
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                if (status := path.stat()).st_mtime < time.time() - unused_for:
                    path.unlink()
                    freed += status.st_size
        return freed
