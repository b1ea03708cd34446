"""Where a sandbox may mount something."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from aenv_cli.errors import InvalidInput, LimitExceeded
from aenv_cli.runtime.records import Mount

MOUNT_LIMIT = 64
_PATH_BYTES = 1024
# The guest's agent needs what it has mounted there.
_RESERVED = ("proc", "sys", "dev")


def checked(mounts: Sequence[Mount]) -> list[Mount]:
    """Return the mounts with their paths in the usual spelling."""
    if len(mounts) > MOUNT_LIMIT:
        raise LimitExceeded(f"a sandbox has at most {MOUNT_LIMIT} mounts")
    mounts = [mount.but(path=_guest_path(mount.path), sub_path=_sub_path(mount.sub_path)) for mount in mounts]
    for path, count in Counter(mount.path for mount in mounts).items():
        if count > 1:
            raise InvalidInput(f"two mounts have the path {path}", hint="give each a path of its own")
    for mount in mounts:
        if bool(mount.volume or mount.volume_id) == bool(mount.host_path):
            raise InvalidInput(f"the mount at {mount.path} needs either a volume or a folder of the host")
    return mounts


def check_nesting(mounts: Sequence[Mount]) -> None:
    """A block volume within a shared folder is mounted last, and would cover another folder within it."""
    shared = [mount.path for mount in mounts if mount.is_shared]
    for block in (mount.path for mount in mounts if mount.kind == "block"):
        inner = next((path for path in shared if path.startswith(f"{block}/")), None)
        if inner and any(block.startswith(f"{path}/") for path in shared):
            raise InvalidInput(
                f"cannot share a folder at {inner}: the block volume at {block} lies in another one",
                hint="mount one of the three elsewhere",
            )


def _is_plain(text: str) -> bool:
    fits = len(text.encode(errors="replace")) <= _PATH_BYTES
    return fits and "\0" not in text and ".." not in text.split("/")


def _guest_path(text: str) -> str:
    parts = PurePosixPath(text).parts[1:]
    if not (text.startswith("/") and _is_plain(text) and parts) or parts[0] in _RESERVED:
        raise InvalidInput(
            f"nothing can be mounted at {text!r}",
            hint=f"give an absolute path of up to {_PATH_BYTES} bytes, other than /, "
            "without '..', and outside /proc, /sys and /dev",
        )
    return "/" + "/".join(parts)


def _sub_path(text: str) -> str:
    if text.startswith("/") or not _is_plain(text):
        raise InvalidInput(f"{text!r} cannot be a mount's sub-path", hint="give a relative path without '..'")
    return "/".join(PurePosixPath(text).parts)
