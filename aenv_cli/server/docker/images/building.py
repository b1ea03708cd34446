"""`docker build`, in the terms of Docker's classic builder."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import TypeAdapter, ValidationError

from aenv_cli.architectures import parse_platform
from aenv_cli.errors import InvalidInput, Unsupported
from aenv_cli.runtime.build import LogLine
from aenv_cli.runtime.build.log import BuildLog
from aenv_cli.runtime.build.uploads import UPLOAD_LIMIT
from aenv_cli.runtime.images import ContextPlan, tag_of
from aenv_cli.runtime.templates import Shape
from aenv_cli.server.context import NodeDep, limited
from aenv_cli.server.docker.errors import message_of
from aenv_cli.server.docker.images.logins import access_of_build
from aenv_cli.server.docker.images.messages import Messages
from aenv_cli.server.docker.images.views import Json
from aenv_cli.server.docker.parameters import FiltersDep, Flag
from aenv_cli.server.docker.routing import USES_IMAGES, docker_router
from aenv_cli.server.docker.streams import Output, Streamed
from aenv_cli.server.errors import json_response

router = docker_router(dispatch=USES_IMAGES)

# By parameter, the option of `docker build` that sets it.
_REFUSED = {
    "cgroupparent": "--cgroup-parent",
    "cpuperiod": "--cpu-period",
    "cpuquota": "--cpu-quota",
    "cpusetcpus": "--cpuset-cpus",
    "cpusetmems": "--cpuset-mems",
    "cpushares": "--cpu-shares",
    "extrahosts": "--add-host",
    "memory": "--memory",
    "memswap": "--memory-swap",
    "outputs": "--output",
    "remote": "a context from a URL",
    "securityopt": "--security-opt",
    "shmsize": "--shm-size",
    "squash": "--squash",
    "ulimits": "--ulimit",
}
_UNSET = ("", "0", "false", "null", "[]")
_NO_BUILDKIT = "use the variables that `aenv docker-env --buildx` prints"

_PAIRS: TypeAdapter[dict[str, str | None] | None] = TypeAdapter(dict[str, str | None] | None)


class ClassicLog(BuildLog):
    def __init__(self, messages: Messages, *, quiet: bool) -> None:
        super().__init__()
        self._messages = messages
        self._quiet = quiet

    def write(self, offset: int, lines: list[LogLine]) -> None:
        for line in () if self._quiet else lines:
            self._messages.send({"stream": f"{line.message}\n"})

    def title(self, stage: str, number: int, total: int, instruction: str) -> str:
        return f"Step {number}/{total} : {instruction}"

    def say_cached(self, title: str) -> None:
        self.add([title, " ---> Using cache"])


def _refuse_options(request: Request) -> None:
    given = request.query_params
    if given.get("version") == "2":
        raise Unsupported("BuildKit is not supported", hint=_NO_BUILDKIT)
    for parameter, option in _REFUSED.items():
        if any(value.lower() not in _UNSET for value in given.getlist(parameter)):
            raise Unsupported(f"a build with {option} ({parameter}) is not supported")
    if (network := given.get("networkmode", "")) not in ("", "default", "bridge", "none"):
        raise Unsupported(f"a build with --network {network} is not supported", hint="give default or none")


@router.post("/build")
async def build(
    node: NodeDep,
    request: Request,
    t: Annotated[list[str], Query(default_factory=list)],
    dockerfile: Annotated[list[str], Query(default_factory=list)],
    target: str = "",
    networkmode: str = "",
    platform: str = "",
    nocache: Flag = False,
    pull: Flag = False,
    q: Flag = False,
) -> Response:
    _refuse_options(request)
    plan = ContextPlan(
        # For a Dockerfile outside the context, docker-py sends its name and then its text.
        dockerfile=next(iter(dockerfile), ""),
        arguments=_pairs(request, "buildargs"),
        target=target,
        labels=_pairs(request, "labels"),
        force=nocache,
        pull=pull,
        online=networkmode != "none",
        shape=Shape(architecture=parse_platform(platform)),
    )
    tags, access = list(dict.fromkeys(map(tag_of, filter(None, t)))), access_of_build(request)
    context = limited(request, UPLOAD_LIMIT).stream()

    async def work(out: Output) -> None:
        messages = Messages(out)
        log = ClassicLog(messages, quiet=q)
        try:
            image = await messages.during(node.image_factory.build(context, plan, tags, access, log))
        except InvalidInput as error:
            if not log.failure:
                raise
            await out.json({"stream": f"{message_of(error)}\n"})
            return await out.json(_failure_of(*log.failure))
        if q:
            return await out.json({"stream": f"{image.id}\n"})
        await out.json({"stream": f" ---> {image.short_id}\n"})
        await out.json({"aux": {"ID": image.id}})
        for line in (f"Successfully built {image.short_id}", *(f"Successfully tagged {tag}" for tag in tags)):
            await out.json({"stream": f"{line}\n"})
        return None

    return Streamed(work)


def _failure_of(argv: Sequence[str], status: int) -> Json:
    """Programs look for these words, and the docker command exits with the code."""
    message = f"The command '{' '.join(argv)}' returned a non-zero code: {status}"
    return {"errorDetail": {"code": status, "message": message}, "error": message}


def _pairs(request: Request, parameter: str) -> dict[str, str]:
    """A build argument without a value is null, and keeps its default."""
    try:
        given = _PAIRS.validate_json(request.query_params.get(parameter) or "null") or {}
    except ValidationError:
        raise InvalidInput(f"{parameter} must be a JSON object of texts") from None
    return {name: value for name, value in given.items() if value is not None}


@router.post("/build/prune")
async def prune(node: NodeDep, filters: FiltersDep, request: Request) -> Response:
    """As `aenv gc --all` does."""
    if (
        filters["until"]
        or filters["unused-for"]
        or request.query_params.get("keep-storage", "") not in _UNSET
    ):
        raise Unsupported("a prune of only a part of the build cache is not supported")
    freed = await node.disk_usage.collect(cached_too=True)
    return json_response({"CachesDeleted": None, "SpaceReclaimed": freed})


@router.post("/session")
@router.post("/grpc")
async def buildkit() -> Response:
    raise Unsupported("BuildKit is not supported", hint=_NO_BUILDKIT)
