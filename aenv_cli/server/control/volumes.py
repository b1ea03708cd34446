"""Volumes. E2B sends only a name and gets a shared folder. AgentENV's further fields make a block volume."""

from datetime import datetime
from pathlib import PurePosixPath
from typing import Literal

from fastapi import Request
from pydantic import Field

from aenv_cli.errors import Conflict, InvalidInput, NotFound
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Mount
from aenv_cli.runtime.volumes import Volume, VolumeKind, VolumeMode, VolumeRecipe
from aenv_cli.server.context import NodeDep, access_for, api_router
from aenv_cli.server.dispatch import USES_SNAPSHOTS
from aenv_cli.server.views import NamedMount, Text, Wire

router = api_router("volumes")


class NewVolume(Wire):
    name: Text
    size_mb: int | None = Field(None, gt=0)
    mode: VolumeMode | None = None
    image: Text | None = None
    from_volume: Text | None = None


class VolumeInfo(Wire):
    volume_id: str
    name: str
    kind: VolumeKind
    # One is listed only once it is whole.
    status: Literal["ready"]
    created_at: datetime
    labels: dict[str, str]
    mode: VolumeMode | None = None
    size_mb: int | None = None
    source: str | None = None
    # Of a copy that the node has made: the sandbox that it was for.
    made_for: str | None = None


class VolumeDetail(VolumeInfo):
    token: str
    # Those that mount it, stopped ones too.
    sandboxes: list[str]
    expires_at: datetime | None = None


# E2B's list, or AgentENV's map from paths to names.
VolumeMounts = list[NamedMount] | dict[Text, Text]


def info_fields(volume: Volume) -> dict[str, object]:
    fields = volume.model_dump(include={"kind", "created_at", "labels"})
    if volume.kind == "block":
        fields |= volume.model_dump(include={"mode", "size_mb"})
        fields |= volume.model_dump(include={"source", "made_for"}, exclude_defaults=True)
    return {"volume_id": volume.id, "name": volume.label, "status": "ready", **fields}


async def detail_of(node: Node, volume: Volume) -> VolumeDetail:
    sandboxes = [claim.sandbox_id for claim in await node.volumes.users(volume)]
    fields = info_fields(volume) | {"token": volume.token, "sandboxes": sandboxes}
    if not sandboxes and (expiry := node.volumes.expiry_of(volume)):
        fields["expires_at"] = expiry
    return VolumeDetail.model_validate(fields)


def mounts_of(given: VolumeMounts | None) -> tuple[Mount, ...]:
    pairs = given.items() if isinstance(given, dict) else [(one.path, one.name) for one in given or ()]
    for path, _ in pairs:
        if str(PurePosixPath(path)) != path:
            raise InvalidInput(
                f"the mount path {path!r} is not normalised", hint="leave out '.' and spare '/'"
            )
    return tuple(Mount(path=path, volume=name) for path, name in pairs)


async def check_known(node: Node, mounts: tuple[Mount, ...]) -> None:
    """E2B's clients would take a 404 for a missing template."""
    for mount in mounts:
        try:
            await node.volumes.find(mount.volume)
        except NotFound as error:
            raise InvalidInput(error.message, hint=error.hint) from None


@router.post("/volumes", status_code=201)
@USES_SNAPSHOTS
async def create_volume(body: NewVolume, node: NodeDep, request: Request) -> VolumeDetail:
    if body.size_mb or body.mode or body.image or body.from_volume:
        recipe = VolumeRecipe(
            body.mode or "exclusive", body.size_mb or 0, body.image or "", body.from_volume or ""
        )
        volume = await node.volumes.create_block(body.name, recipe, access=access_for(request))
    else:
        try:
            volume = await node.volumes.create_folder(body.name)
        except Conflict as error:  # As E2B answers.
            raise InvalidInput(error.message, hint=error.hint) from None
    return await detail_of(node, volume)


@router.get("/volumes")
async def list_volumes(node: NodeDep) -> list[VolumeInfo]:
    return [VolumeInfo.model_validate(info_fields(volume)) for volume in await node.volumes.all()]


@router.get("/volumes/{volume_id}")
async def get_volume(volume_id: Text, node: NodeDep) -> VolumeDetail:
    """It also takes a name."""
    return await detail_of(node, await node.volumes.find(volume_id))


@router.delete("/volumes/{volume_id}", status_code=204)
async def remove_volume(volume_id: Text, node: NodeDep) -> None:
    await node.volumes.remove(volume_id)
