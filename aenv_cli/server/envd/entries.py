"""The `filesystem.Filesystem` service, but for its watches."""

import errno
import posixpath
import stat
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from pydantic import NonNegativeInt

from aenv_cli.errors import InvalidInput, NotFound
from aenv_cli.runtime.agent import Entry, GuestFileError
from aenv_cli.server.envd.call import Call, valid_text
from aenv_cli.server.envd.connect import AlreadyExists, Json, Message, unary_message

METADATA_PREFIX = "user.e2b."
_EPOCH = datetime.fromtimestamp(0, UTC)


class AtPath(Message):
    path: str = ""


class ListDir(AtPath):
    depth: NonNegativeInt = 0


class Move(Message):
    source: str = ""
    destination: str = ""


def _time(nanoseconds: int) -> str:
    return (_EPOCH + timedelta(microseconds=nanoseconds // 1000)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def describe(path: str, entry: Entry) -> Json:
    """A link takes the type and mode of what it leads to."""
    mode = entry.resolved_mode or entry.mode
    kind = "DIRECTORY" if stat.S_ISDIR(mode) else "SYMLINK" if stat.S_ISLNK(mode) else "FILE"
    path = valid_text(path)
    described: dict[str, object] = {
        "name": posixpath.basename(path.rstrip("/")) or "/",
        "type": f"FILE_TYPE_{kind}",
        "path": path,
        "size": str(entry.size),
        "mode": mode & 0o777,
        "permissions": stat.filemode(entry.mode & 0xFFFF),
        "owner": valid_text(entry.owner),
        "group": valid_text(entry.group),
        "modifiedTime": _time(entry.mtime_ns),
    }
    if stat.S_ISLNK(entry.mode):
        described |= {
            "symlinkTarget": valid_text(entry.resolved_path or entry.link_target),
            "isSymlink": True,
        }
    metadata = {
        valid_text(name.removeprefix(METADATA_PREFIX)): value.decode(errors="replace")
        for name, value in entry.xattrs.items()
        if name.startswith(METADATA_PREFIX)
    }
    return described | ({"metadata": metadata} if metadata else {})


async def _entry_at(call: Call, path: str) -> Json:
    try:
        return {"entry": describe(path, await call.files.lstat(path))}
    except GuestFileError as error:
        # Nothing exists below a file, and `exists` must say so rather than fail.
        raise (NotFound(error.message) if error.errno == errno.ENOTDIR else error) from None


async def stat_path(call: Call) -> Json:
    return await _entry_at(call, await call.resolve((await unary_message(call, AtPath)).path))


async def make_dir(call: Call) -> Json:
    path = await call.resolve((await unary_message(call, AtPath)).path)
    path = path.rstrip("/") or path
    try:
        await call.files.mkdir(path, parents=True, owner=await call.user())
    except GuestFileError as error:
        if error.errno != errno.EEXIST:
            raise
        if stat.S_ISDIR((await call.files.stat(path)).mode):
            raise AlreadyExists(f"the folder {path!r} exists already") from None
        raise InvalidInput(f"{path!r} exists already, and is not a folder") from None
    return await _entry_at(call, path)


async def move(call: Call) -> Json:
    request = await unary_message(call, Move)
    source, destination = await call.resolve(request.source), await call.resolve(request.destination)
    await call.files.rename(source, destination, parents=True, owner=await call.user())
    return await _entry_at(call, destination)


async def list_dir(call: Call) -> Json:
    request = await unary_message(call, ListDir)
    path = await call.resolve(request.path)
    entries = await call.files.listdir(path, depth=request.depth or 1)
    return {"entries": [describe(posixpath.join(path, entry.name), entry) for entry in entries]}


async def remove(call: Call) -> Json:
    path = (await unary_message(call, AtPath)).path
    if not path:  # It would mean the working folder, and is far more often a variable that was never set.
        raise InvalidInput("the path to remove is empty")
    with suppress(NotFound):
        await call.files.remove(await call.resolve(path))
    return {}
