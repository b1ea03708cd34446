"""A container's life after its creation, with Docker's statuses and words, since clients branch on them."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal

from fastapi import Query, Response

from aenv_cli.errors import Conflict, InvalidInput
from aenv_cli.runtime.agent import CommandNotFound, NotExecutable, UnknownUser
from aenv_cli.runtime.containers import Exit, signal_number
from aenv_cli.runtime.records import Sandbox, long_id
from aenv_cli.server.context import NodeDep
from aenv_cli.server.dispatch import Does
from aenv_cli.server.docker.containers.creation import checked_name, taking_name
from aenv_cli.server.docker.containers.lookup import ContainerDep, container_name, is_up, not_running
from aenv_cli.server.docker.containers.options import refusal
from aenv_cli.server.docker.containers.stored import main_of
from aenv_cli.server.docker.errors import message_of, named
from aenv_cli.server.docker.parameters import Flag
from aenv_cli.server.docker.routing import by_container, docker_router
from aenv_cli.server.docker.streams import Output, Streamed

router = docker_router()

_NO_STATUS = -1
_FAILED_STARTS = (126, 127, 128)
# Negative is for ever.
Grace = Annotated[int | None, Query(alias="t", gt=-(1 << 31), lt=1 << 31)]


def _done(has_changed: bool = True) -> Response:
    return Response(status_code=204 if has_changed else 304)


@contextmanager
def _starting(container: Sandbox) -> Iterator[None]:
    """`docker run` exits with 127 or 126 by the words in these messages."""
    spec = main_of(container).spec
    program = spec.argv[0]
    failed = f'unable to start container process: exec: "{program}"'
    try:
        yield
    except CommandNotFound:
        cause = "no such file or directory" if "/" in program else "executable file not found in $PATH"
        raise InvalidInput(f"{failed}: {cause}") from None
    except NotExecutable as error:
        raise InvalidInput(f"{failed}: permission denied", hint=error.message) from None
    except UnknownUser:
        raise InvalidInput(f"unable to find user {spec.user}: no matching entries in passwd file") from None


@router.post("/containers/{container}/start")
@by_container(Does.RESUME_SANDBOX)
async def start(container: ContainerDep, node: NodeDep, checkpoint: str = "") -> Response:
    if checkpoint:
        raise refusal("--checkpoint", "`aenv snapshot` and `aenv rollback` save and restore a container")
    if container.status == "paused":
        raise Conflict("cannot start a paused container, try unpause instead")
    with _starting(container):
        return _done(await node.containers.start(container.id))


@router.post("/containers/{container}/stop")
async def stop(container: ContainerDep, node: NodeDep, grace: Grace = None, signal: str = "") -> Response:
    number = signal_number(signal) if signal else None
    return _done(await node.containers.stop(container.id, signal=number, timeout=grace))


@router.post("/containers/{container}/restart")
async def restart(container: ContainerDep, node: NodeDep, grace: Grace = None, signal: str = "") -> Response:
    number = signal_number(signal) if signal else None
    with _starting(container):
        await node.containers.restart(container.id, signal=number, timeout=grace)
    return _done()


@router.post("/containers/{container}/kill")
async def kill(container: ContainerDep, node: NodeDep, signal: str = "") -> Response:
    number = signal_number(signal or "KILL")
    if not is_up(container):
        raise Conflict(f"cannot kill container: {container_name(container)}: {not_running(container)}")
    await node.containers.kill(container.id, number)
    return _done()


@router.post("/containers/{container}/pause")
async def pause(container: ContainerDep, node: NodeDep) -> Response:
    if not is_up(container):
        raise not_running(container)
    if not await node.sandboxes.pause(container.id):
        raise Conflict(f"container {long_id(container.id)} is already paused")
    return _done()


@router.post("/containers/{container}/unpause")
@by_container(Does.RESUME_SANDBOX)
async def unpause(container: ContainerDep, node: NodeDep) -> Response:
    if not node.containers.keep_awake(container.id) and container.status != "paused":
        raise Conflict(f"Container {long_id(container.id)} is not paused")
    await node.sandboxes.resume(container.id)
    return _done()


@router.post("/containers/{container}/rename")
async def rename(container: ContainerDep, node: NodeDep, name: str = "") -> Response:
    name = checked_name(name.strip())
    if name == container.options.name:
        raise InvalidInput("Renaming a container with the same name as its current name")
    with taking_name(name):
        await node.containers.rename(container.id, name)
    return _done()


@router.post("/containers/{container}/wait")
async def wait(
    container: ContainerDep, node: NodeDep, condition: Literal["", "not-running", "next-exit", "removed"] = ""
) -> Response:
    async def work(output: Output) -> None:
        ending = node.containers.wait(container.id, condition or "not-running")
        try:
            # `docker run` starts the container once it has the head, and so cannot miss the exit.
            await output.begin()
            ended = await ending
        except (Exception, asyncio.CancelledError) as failure:
            # Go reads an answer without a status as 0, which is success.
            ended = Exit(_NO_STATUS, error=message_of(named(failure)))
        finally:
            ending.cancel()
        # A start that fails has its own answer, and `docker run` would print both.
        has_error = ended.error and ended.code not in _FAILED_STARTS
        await output.json(
            {"StatusCode": ended.code, "Error": {"Message": ended.error} if has_error else None}
        )

    return Streamed(work)


@router.delete("/containers/{container}")
@by_container(Does.REMOVE_SANDBOX)
async def remove(
    container: ContainerDep, node: NodeDep, force: Flag = False, link: Flag = False, v: Flag = False
) -> Response:
    if link:
        raise refusal("rm --link", "a link lasts as long as its container")
    if force:
        await node.sandboxes.remove(container.id)
    elif not await node.containers.remove_if_stopped(container.id):
        cause = "container is running: stop the container before removing or force remove"
        if container.status == "paused":
            cause = "container is paused and must be unpaused first"
        raise Conflict(f'cannot remove container "/{container_name(container)}": {cause}')
    if v:
        await node.container_volumes.remove_anonymous(container)
    return _done()
