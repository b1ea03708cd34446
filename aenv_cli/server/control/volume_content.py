"""E2B's API for the files of a folder volume. The volume's token opens it, and the API key does not."""

import asyncio
import posixpath
import stat
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from typing import Annotated, BinaryIO, Literal

from fastapi import Depends, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import Field

from aenv_cli.runtime.folders.content import Attributes, Content, Item
from aenv_cli.server.auth import VOLUME_CONTENT_PREFIX
from aenv_cli.server.context import NodeDep, api_router
from aenv_cli.server.dispatch import About, Dispatch
from aenv_cli.server.views import Wire

router = api_router(
    "volumes", f"{VOLUME_CONTENT_PREFIX}{{volume_id}}", dispatch=Dispatch(About.FOLDER, ("volume_id",))
)

MAX_DEPTH = 10
_PIECE = 1 << 20
_LAST_ID = 2**32 - 2
_EPOCH = datetime.fromtimestamp(0, UTC)
# A file's times can be set to anything, and a date ends with the year 9999.
_LAST_SECOND = int(datetime(9999, 1, 1, tzinfo=UTC).timestamp())

Kind = Literal["file", "directory", "symlink", "unknown"]
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}

Id = Annotated[int | None, Field(ge=0, le=_LAST_ID)]
Mode = Annotated[int | None, Field(ge=0, le=0o7777)]


class VolumeEntry(Wire):
    name: str
    type: Kind
    path: str
    size: int
    mode: int
    uid: int
    gid: int
    atime: datetime
    mtime: datetime
    ctime: datetime
    target: str | None = None


class Ownership(Wire):
    uid: Id = None
    gid: Id = None
    mode: Mode = None


def _time(nanoseconds: int) -> datetime:
    return _EPOCH + timedelta(microseconds=min(max(nanoseconds // 1000, 0), _LAST_SECOND * 10**6))


def _text(name: str) -> str:
    """JSON has no way to spell a name that is not UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


def _entry(item: Item) -> VolumeEntry:
    status, path = item.status, _text(item.path)
    entry = VolumeEntry(
        name=posixpath.basename(path) or "/",
        type=_KINDS.get(stat.S_IFMT(status.mode), "unknown"),
        path=path,
        size=status.size,
        mode=stat.S_IMODE(status.mode),
        uid=status.uid,
        gid=status.gid,
        atime=_time(status.atime_ns),
        mtime=_time(status.mtime_ns),
        ctime=_time(status.ctime_ns),
    )
    return entry if item.target is None else entry.model_copy(update={"target": _text(item.target)})


async def _content(
    volume_id: str, node: NodeDep, path: str = "/", authorization: Annotated[str, Header()] = ""
) -> Content:
    return await node.volumes.folders.content(volume_id, authorization.removeprefix("Bearer "), path)


async def _attributes(uid: Id = None, gid: Id = None, mode: Mode = None) -> Attributes:
    return Attributes(uid, gid, mode)


ContentDep = Annotated[Content, Depends(_content)]
AttributesDep = Annotated[Attributes, Depends(_attributes)]


@router.get("/file", response_class=Response)
async def read_volume_file(content: ContentDep) -> Response:
    async def pieces(file: BinaryIO) -> AsyncIterator[bytes]:
        with file:
            while piece := await asyncio.to_thread(file.read, _PIECE):
                yield piece

    file = await asyncio.to_thread(content.open)
    return StreamingResponse(pieces(file), media_type="application/octet-stream")


@router.put("/file", status_code=201)
async def write_volume_file(
    content: ContentDep, attributes: AttributesDep, request: Request, node: NodeDep, force: bool = False
) -> VolumeEntry:
    return _entry(await node.volumes.folders.write(content, request.stream(), attributes, force=force))


@router.get("/dir")
async def list_volume_directory(
    content: ContentDep, depth: Annotated[int, Query(ge=0, le=MAX_DEPTH)] = 1
) -> list[VolumeEntry]:
    return await asyncio.to_thread(lambda: [_entry(item) for item in content.listing(depth)])


@router.post("/dir", status_code=201)
async def make_volume_directory(
    content: ContentDep, attributes: AttributesDep, force: bool = False
) -> VolumeEntry:
    return _entry(await asyncio.to_thread(content.make_directory, attributes, force=force))


@router.get("/path")
async def show_volume_path(content: ContentDep) -> VolumeEntry:
    return _entry(await asyncio.to_thread(content.stat))


@router.patch("/path")
async def change_volume_path(content: ContentDep, body: Ownership) -> VolumeEntry:
    return _entry(await asyncio.to_thread(content.change, Attributes(body.uid, body.gid, body.mode)))


@router.delete("/path", status_code=204)
async def remove_volume_path(content: ContentDep, node: NodeDep) -> None:
    await node.volumes.folders.remove(content)
