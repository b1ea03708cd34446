"""What a sandbox shares, and where."""

import errno
import hashlib
import os
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from aenv_cli.config import Home, Settings
from aenv_cli.errors import InvalidInput, Unsupported
from aenv_cli.runtime.agent.errors import describe
from aenv_cli.runtime.agent.folders import FolderMount
from aenv_cli.runtime.folders.files import Folder
from aenv_cli.runtime.records import Sandbox


@dataclass(frozen=True)
class Share:
    # A folder or a file of the host. No part of the path is a symlink.
    source: str
    target: str
    read_only: bool = False
    # The guest keeps the mount as it is, but the host refuses every change.
    sealed: bool = False
    # How many bytes of its disk the guest must leave free.
    reserve: int = 0
    # Whether it first gets what the image has at the target, if it is empty.
    seed: bool = False

    @property
    def is_writable(self) -> bool:
        return not (self.read_only or self.sealed)

    def is_file(self) -> bool:
        """Refuse a source that cannot be shared."""
        action = f"cannot share {self.source} at {self.target}"
        try:
            with Folder(self.source) as folder:
                mode = os.fstat(folder.top.fd).st_mode
        except OSError as error:
            if error.errno == errno.ENOSYS:
                raise Unsupported(f"{action}: that needs Linux 5.6 or later on the host") from None
            cause = (
                "a symlink has taken its place" if error.errno == errno.ELOOP else describe(error.errno or 0)
            )
            raise InvalidInput(
                f"{action}: {cause}", hint="it must be there whenever the sandbox runs"
            ) from None
        if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            raise InvalidInput(
                f"{action}: it is neither a folder nor a regular file",
                hint="a socket, a FIFO or a device of the host cannot be used from a virtual machine",
            )
        return stat.S_ISREG(mode)

    def needs_seed(self) -> bool:
        if not self.seed or self.is_file():
            return False
        with Folder(self.source) as folder, os.scandir(folder.open_directory(folder.top).fd) as entries:
            return not any(entries)


def shares_of(
    home: Home, settings: Settings, sandbox: Sandbox, *, sealed: bool = False, may_seed: bool = False
) -> list[Share]:
    """They come from the sandbox's record, and never from a snapshot, which anybody may have written."""
    return [
        Share(
            str(Path(one.real_path if one.host_path else home.folders / one.volume_id, one.sub_path)),
            one.path,
            one.read_only,
            sealed,
            0 if one.host_path else settings.disk_reserve_mb << 20,
            may_seed and one.seed and not one.host_path,
        )
        for one in sandbox.options.mounts
        if one.is_shared
    ]


def guest_mounts(shares: Sequence[Share], files: Sequence[bool]) -> list[FolderMount]:
    """A key covers the mounts that its own lies in, since they take it along when they go."""

    def key(share: Share) -> int:
        around = (one for one in shares if f"{share.target}/".startswith(f"{one.target}/"))
        text = ascii([(one.source, one.target, one.read_only) for one in around])
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())

    return [
        FolderMount(key(share), share.target, is_file, share.read_only)
        for share, is_file in zip(shares, files, strict=True)
    ]
