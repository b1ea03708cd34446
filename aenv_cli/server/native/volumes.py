"""Volumes: making, listing, pushing and removing them, and what a start says of its mounts."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import Field, Json
from pydantic.alias_generators import to_camel

from aenv_cli.errors import AenvError, InvalidInput, NotFound
from aenv_cli.registry.access import LentAccess
from aenv_cli.registry.progress import Progress
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Mount
from aenv_cli.runtime.tasks import start_task
from aenv_cli.runtime.volumes import Volume, VolumeKind, VolumeMode, VolumeRecipe
from aenv_cli.server.context import NodeDep, access_for
from aenv_cli.server.control.volumes import VolumeDetail, detail_of
from aenv_cli.server.dispatch import USES_SNAPSHOTS
from aenv_cli.server.host_paths import check_host_path
from aenv_cli.server.native.routing import Body, native_router, suggesting
from aenv_cli.server.native.streams import Stream, Streamed, with_progress
from aenv_cli.server.views import Text

router = native_router()

VolumeReference = Annotated[Text, Query(description="A name or an ID.")]


class NewMount(Body):
    path: Text
    volume: Text = ""
    host_path: Text = ""
    read_only: bool = False
    sub_path: Text = ""
    seed: bool = False


class BlockVolume(Body):
    name: Text
    mode: VolumeMode = "exclusive"
    size_mb: int = 0
    labels: dict[Text, Text] = Field(default_factory=dict)


class NewVolume(BlockVolume):
    kind: VolumeKind = "block"
    image: Text = ""
    from_volume: Text = ""
    eager: bool = False
    access: LentAccess = LentAccess()


class Push(Body):
    destination: Text
    access: LentAccess = LentAccess()


class Prune(Body):
    # Beside the copies that the node has made, the volumes that users have.
    every: bool = False
    labels: list[Text] = Field(default_factory=list)


async def _find(node: Node, reference: str) -> Volume:
    try:
        return await node.volumes.find(reference)
    except NotFound as error:
        raise suggesting(error, reference, [one.label for one in await node.volumes.all()]) from None


async def checked_mounts(node: Node, request: Request, asked: list[NewMount]) -> tuple[Mount, ...]:
    """A mistake shows before a pull that may take minutes."""
    for mount in asked:
        if mount.host_path:
            check_host_path(request, mount.host_path)
        elif mount.volume:
            await _find(node, mount.volume)
    return tuple(Mount(**mount.model_dump()) for mount in asked)


@router.post("/volumes")
@USES_SNAPSHOTS
async def create(body: NewVolume, node: NodeDep, request: Request) -> Response:
    """Stream the progress of a pull, and then the volume."""
    recipe = VolumeRecipe(body.mode, body.size_mb, body.image, body.from_volume, eager=body.eager)
    if body.kind == "folder" and recipe != VolumeRecipe():
        raise InvalidInput("a shared folder has no size, mode or source", hint="make a block volume")

    async def work(progress: Progress) -> VolumeDetail:
        if body.kind == "folder":
            volume = await node.volumes.create_folder(body.name, labels=body.labels)
        else:
            volume = await node.volumes.create_block(
                body.name,
                recipe,
                labels=body.labels,
                access=access_for(request, body.access),
                progress=progress,
            )
        return await detail_of(node, volume)

    return with_progress(work)


@router.post("/volumes/files")
async def create_of_files(
    new: Annotated[Json[BlockVolume], Query(description="The volume, as JSON.")],
    node: NodeDep,
    request: Request,
) -> Response:
    """Take a plain tar, and answer with the block volume that holds its files."""
    body, has_arrived = request.stream(), asyncio.Event()

    async def tar() -> AsyncIterator[bytes]:
        async for chunk in body:
            yield chunk
        has_arrived.set()

    recipe = VolumeRecipe(new.mode, new.size_mb, tar=tar())
    making = start_task(node.volumes.create_block(new.name, recipe, labels=new.labels))
    making.add_done_callback(lambda _: has_arrived.set())
    await has_arrived.wait()
    if making.done() and isinstance(making.exception(), AenvError):
        async for _ in body:  # A client reads no answer until it has sent everything.
            pass

    async def work(_: Stream) -> VolumeDetail:
        return await detail_of(node, await making)

    return Streamed(work)


@router.get("/volumes")
async def list_volumes(node: NodeDep) -> list[VolumeDetail]:
    return [await detail_of(node, volume) for volume in await node.volumes.all()]


@router.get("/volume")
async def get(volume: VolumeReference, node: NodeDep) -> VolumeDetail:
    return await detail_of(node, await _find(node, volume))


@router.delete("/volume", status_code=204)
async def remove(volume: VolumeReference, node: NodeDep) -> None:
    await node.volumes.remove((await _find(node, volume)).id)


@router.post("/volumes/prune")
async def prune(body: Prune, node: NodeDep) -> list[str]:
    """Return the names of those that were removed."""
    return [volume.label for volume in await node.volumes.prune(every=body.every, labels=body.labels)]


@router.post("/volume/push")
async def push(volume: VolumeReference, body: Push, node: NodeDep, request: Request) -> Response:
    """Stream the progress, and then what was uploaded."""
    found, access = await _find(node, volume), access_for(request, body.access)

    async def work(progress: Progress) -> object:
        result = await node.volumes.push(found.id, body.destination, access, progress)
        return {to_camel(key): value for key, value in asdict(result).items()}

    return with_progress(work)
