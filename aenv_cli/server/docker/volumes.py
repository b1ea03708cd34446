"""The routes about volumes."""

from contextlib import suppress

from fastapi import Response

from aenv_cli.errors import Conflict, NotFound
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.projects import current_project
from aenv_cli.runtime.volumes import Volume
from aenv_cli.server.context import NodeDep
from aenv_cli.server.docker.containers import options
from aenv_cli.server.docker.containers.listing import matching
from aenv_cli.server.docker.containers.mounts import ANONYMOUS, ensure_volume
from aenv_cli.server.docker.containers.request import Driver
from aenv_cli.server.docker.parameters import FiltersDep, Flag, timestamp
from aenv_cli.server.docker.routing import Body, docker_router
from aenv_cli.server.errors import json_response
from aenv_cli.server.views import Text

router = docker_router()


class NewVolume(Body):
    name: Text = ""
    driver: Text = ""
    driver_opts: dict[Text, Text] = {}
    labels: dict[Text, Text] = {}


def _shown(volume: Volume) -> dict[str, object]:
    return {
        "Name": volume.label,
        "Driver": "local",
        "Mountpoint": "",
        "CreatedAt": timestamp(volume.created_at),
        "Status": {"Kind": volume.kind},
        "Labels": volume.labels,
        "Scope": "local",
        "Options": None,
    }


async def _own_volumes(node: Node) -> list[Volume]:
    """Compose takes a volume for its own by its labels, so the operator gets none of a project's."""
    return [volume for volume in await node.volumes.all() if volume.project == current_project()]


async def _find(node: Node, name: str) -> Volume:
    if volume := await node.volumes.look_up(name):
        return volume
    raise NotFound(f"get {name}: no such volume")


@router.get("/volumes")
async def list_volumes(node: NodeDep, filters: FiltersDep) -> Response:
    filters.allow("dangling", "driver", "label", "name")
    dangling = filters.flag("dangling")

    async def passes(volume: Volume) -> bool:
        return (
            filters.passes_labels(volume.labels)
            and filters.passes("name", lambda pattern: matching(pattern)(volume.name))
            and filters.passes("driver", "local".__eq__)
            and (dangling is None or dangling != bool(await node.volumes.users(volume)))
        )

    listed = [_shown(volume) for volume in await _own_volumes(node) if await passes(volume)]
    return json_response({"Volumes": listed, "Warnings": None})


@router.post("/volumes/create")
async def create_volume(body: NewVolume, node: NodeDep) -> Response:
    options.check(body.model_extra, {}, "Volume")
    driver = Driver(name=body.driver, options=body.driver_opts)
    return json_response(_shown(await ensure_volume(node, body.name, body.labels, driver)), 201)


@router.post("/volumes/prune")
async def prune_volumes(node: NodeDep, filters: FiltersDep) -> Response:
    """Named volumes go only with the filter `all`, whichever version of the API a client speaks."""
    filters.allow("all", "label", "label!")
    removed = []
    for volume in await _own_volumes(node):
        if (filters.flag("all") or ANONYMOUS in volume.labels) and filters.passes_labels(volume.labels):
            with suppress(Conflict, NotFound):
                removed.append((await node.volumes.remove(volume.id)).name)
    return json_response({"VolumesDeleted": removed or None, "SpaceReclaimed": 0})


@router.get("/volumes/{name}")
async def inspect_volume(name: str, node: NodeDep) -> Response:
    return json_response(_shown(await _find(node, name)))


@router.delete("/volumes/{name}", status_code=204)
async def remove_volume(name: str, node: NodeDep, force: Flag = False) -> None:
    """As in Docker, `force` excuses a volume that is missing, and not one that is in use."""
    with suppress(*(NotFound,) * force):
        await node.volumes.remove((await _find(node, name)).id)
