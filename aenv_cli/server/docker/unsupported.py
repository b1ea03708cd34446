"""The routes that aenv lacks. Each is refused by name, where a 404 would read as a missing object."""

from fastapi import Request

from aenv_cli.errors import NotFound, Unsupported
from aenv_cli.server.docker.routing import docker_router

router = docker_router()

_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
_SWARM = ("Swarm", "`aenv serve --etcd` joins hosts into a cluster")
_BUILDKIT = ("BuildKit", "set DOCKER_BUILDKIT=0, as `aenv docker-env` does")
# By a path's first part: what is missing, and what to do.
_FEATURES = {
    **dict.fromkeys(("swarm", "nodes", "services", "tasks", "secrets", "configs"), _SWARM),
    **dict.fromkeys(("session", "grpc"), _BUILDKIT),
    "plugins": ("the engine's plug-ins", None),
}
_PARTLY_OFFERED = {
    *("auth", "build", "commit", "containers", "distribution"),
    *("exec", "images", "networks", "system", "volumes"),
}


@router.api_route("/{path:path}", methods=_METHODS)
async def refuse(path: str, request: Request) -> None:
    first = path.partition("/")[0]
    if first == "plugins" and path.endswith("/json"):  # `docker inspect` tries every kind of object.
        raise NotFound(f"plugin {path.removeprefix('plugins/').removesuffix('/json')!r} not found")
    if first in _FEATURES:
        feature, hint = _FEATURES[first]
        raise Unsupported(f"aenv does not offer {feature}", hint=hint)
    if first == "containers" and "/checkpoints" in path:
        raise Unsupported("aenv does not offer Docker's checkpoints", hint="use `aenv snapshot create`")
    if first == "containers" and path.endswith("/update"):
        raise Unsupported("aenv does not offer `docker update`", hint="give the limits to `docker run`")
    if path == "system/df":
        raise Unsupported("aenv does not offer `docker system df`", hint="use `aenv df`")
    if first in _PARTLY_OFFERED:
        raise Unsupported(f"aenv does not offer {request.method} /{path}")
    raise NotFound("page not found")
