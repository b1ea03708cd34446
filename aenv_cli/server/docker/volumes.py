"""The routes about volumes."""

from fastapi import Response

from aenv_cli.errors import NotFound, Unsupported
from aenv_cli.server.docker.routing import docker_router
from aenv_cli.server.errors import json_response

router = docker_router()


@router.get("/volumes")
async def list_volumes() -> Response:
    return json_response({"Volumes": [], "Warnings": None})


@router.post("/volumes/create")
async def create_volume() -> None:
    raise Unsupported("aenv does not offer volumes", hint="`docker cp` copies files in and out")


@router.post("/volumes/prune")
async def prune_volumes() -> Response:
    return json_response({"VolumesDeleted": None, "SpaceReclaimed": 0})


@router.api_route("/volumes/{name}", methods=["GET", "DELETE"])
async def no_such_volume(name: str) -> None:
    raise NotFound(f"get {name}: no such volume")
