"""Running a command. One stream carries its output; its input and signals come as requests beside it."""

import asyncio
import signal
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from stat import S_ISREG
from typing import Annotated, Self

from fastapi import Request, Response
from pydantic import Field, model_validator

from aenv_cli.errors import AenvError, Conflict, InvalidInput
from aenv_cli.frames import Kind
from aenv_cli.runtime.agent import (
    CommandInfo,
    CommandNotFound,
    GuestFileError,
    NotExecutable,
    Process,
    as_step,
    session_of,
)
from aenv_cli.runtime.commands import MAX_OUTPUT_LIMIT, Cut, Result, RunningCommand, cause_of, explain
from aenv_cli.runtime.machine.guest import Guest
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.projects import current_project
from aenv_cli.runtime.records import new_id
from aenv_cli.server.context import NodeDep, Service, service_of, takes_a_command
from aenv_cli.server.dispatch import (
    About,
    Dispatch,
)
from aenv_cli.server.errors import error_response, json_response
from aenv_cli.server.native.routing import Body, SandboxId, native_router
from aenv_cli.server.native.streams import Stream, Streamed

router = native_router()
about_command = Dispatch(About.COMMAND, by=("command_id",))

_SHELL_FOLDERS = ("/bin", "/usr/bin", "/usr/local/bin", "/busybox")
_LAST_SIGNAL = 64
Side = Annotated[int, Field(ge=0, le=0xFFFF)]
# For each stream. Of a longer one, the first and the last half of this are sent.
MaxOutput = Annotated[int | None, Field(ge=0, le=MAX_OUTPUT_LIMIT)]
Offset = Annotated[int | None, Field(ge=0, lt=1 << 62)]
Json = dict[str, object]


class Exec(Body):
    argv: list[str] = []
    # In place of `argv`: a line for the image's shell, an interactive shell, or the image's own command.
    script: str | None = None
    shell: bool = False
    default_command: bool = False
    env: dict[str, str] = {}
    cwd: str = ""
    user: str = ""
    stdin: bool = False
    # Columns and rows.
    terminal: tuple[Side, Side] | None = None
    # Seconds after which it is killed, with all its descendants.
    timeout: float | None = Field(None, gt=0, lt=1 << 31)
    detach: bool = False
    max_output: MaxOutput = None
    merge_output: bool = False
    # The named shell that runs `script` as a step.
    session: str | None = None

    @model_validator(mode="after")
    def _check_step(self) -> Self:
        others = self.argv, self.shell, self.default_command, self.env, self.cwd, self.stdin, self.terminal
        if self.session is not None and (self.script is None or any(others)):
            raise ValueError("a session takes a script, and no variables, folder, input or terminal")
        return self


class Attach(Body):
    process_id: str = Field(alias="processID", min_length=1, max_length=64)
    # Where to begin, counting both streams.
    offset: Offset = None
    # How far the caller itself has read. It is ignored if the sandbox has gone back since.
    hint: Offset = None
    max_output: MaxOutput = None


class Signal(Body):
    signal: int = Field(ge=1, le=_LAST_SIGNAL)


class Size(Body):
    columns: Side
    rows: Side


@router.post("/sandbox/exec")
@takes_a_command
async def run_command(sandbox: SandboxId, body: Exec, request: Request) -> Response:
    """Stream an event with the `commandID`, the output, and a result with the `status`."""
    service = service_of(request)

    async def work(stream: Stream) -> object:
        async with attended(service.node, sandbox) as guest:
            return await _run(service, guest, body, stream)

    return Streamed(work)


@asynccontextmanager
async def attended(node: Node, sandbox_id: str) -> AsyncIterator[Guest]:
    """Wake a sandbox, and keep it from timing out."""
    async with node.sandboxes.guest(sandbox_id, wake=True, attend=True, explain=True) as guest:
        try:
            yield guest
        except GuestFileError as error:
            error.hint = error.hint or f"`aenv exec {sandbox_id} ls -l FOLDER` shows what is there"
            raise


async def _argv(guest: Guest, body: Exec) -> list[str]:
    if body.shell:
        return [await _find_shell(guest)]
    if body.script is not None:
        return guest.shell(body.script)
    if not body.default_command:
        return body.argv
    if argv := [*guest.config.entrypoint, *guest.config.cmd]:
        return argv
    raise InvalidInput("the image has no entrypoint and no command", hint="give a command after its name")


async def _find_shell(guest: Guest) -> str:
    for path in (f"{folder}/{name}" for name in ("bash", "sh") for folder in _SHELL_FOLDERS):
        with suppress(GuestFileError):
            if S_ISREG((await guest.agent.files.stat(path)).mode):
                return path
    raise InvalidInput(
        f"sandbox {guest.sandbox_id} has no shell: its image holds neither bash nor sh",
        hint=f"`aenv exec {guest.sandbox_id} PROGRAM` runs one of the image's own programs",
    )


async def _run(service: Service, guest: Guest, body: Exec, stream: Stream) -> object:
    command = replace(
        guest.command(
            await _argv(guest, body),
            env=body.env,
            cwd=body.cwd,
            user=body.user,
            stdin=body.stdin,
            pty=body.terminal,
        ),
        lifetime=max(body.timeout, 1e-6) if body.timeout else 0,
        title=body.script or "",
        merge_output=body.merge_output,
    )
    if body.session is not None:
        command = as_step(command, body.session, body.script or "")
    commands, relay = service.node.commands, _Relay(service, guest, stream, merged=body.merge_output)
    try:
        running = await commands.start(guest, command, max_output=body.max_output)
    except (CommandNotFound, NotExecutable) as error:
        await relay.begin({"pid": 0})
        await relay.say(explain(error))
        return await relay.end(await commands.could_not_run(guest, command, error))
    async with running:
        if body.detach:
            await relay.begin(_start_of(running.process))
            return {"status": 0}
        try:
            return await relay.follow(running)
        except asyncio.CancelledError:
            # The caller has hung up. If it is the node that goes, the command is paused with the rest.
            if not service.stopping.is_set():
                with suppress(AenvError):
                    running.process.signal(signal.SIGHUP, group=True)
            raise


@router.post("/sandbox/attach")
async def attach(sandbox: SandboxId, body: Attach, request: Request) -> Response:
    """Stream a command from its first unread byte, as `exec` does. Hanging up leaves it running."""
    service = service_of(request)

    async def work(stream: Stream) -> object:
        async with (
            attended(service.node, sandbox) as guest,
            await service.node.commands.attach(
                guest,
                body.process_id,
                position=body.hint if body.offset is None else body.offset,
                is_hint=body.offset is None,
                max_output=body.max_output,
            ) as running,
        ):
            return await _Relay(service, guest, stream).follow(running)

    return Streamed(work)


@router.get("/sandbox/processes", response_model=list[Json])
async def list_processes(sandbox: SandboxId, node: NodeDep) -> Response:
    """List the commands that run, and those whose end nobody has read."""
    async with attended(node, sandbox) as guest:
        return json_response([_row_of(info) for info in await guest.agent.commands()])


def _row_of(info: CommandInfo) -> Json:
    return {
        "processID": guest_text(info.id),
        "pid": info.pid,
        "command": guest_text(info.title),
        "session": guest_text(session_of(info.tag)),
        "startedAt": datetime.fromtimestamp(info.started_ns / 1e9, UTC).isoformat(),
        "outputBytes": info.size,
        "unreadBytes": info.size - info.position,
    } | ({"status": info.exit.status, "cause": cause_of(info.exit)} if info.exit else {})


def guest_text(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="replace")


def _start_of(process: Process) -> Json:
    """An older agent's commands have no ID."""
    place = {"offset": process.position, "lost": process.lost}
    return {"pid": process.pid, "processID": guest_text(process.id), "terminal": process.has_pty} | place


def result_body(result: Result) -> Json:
    return {
        "status": result.status,
        "timedOut": result.cause == "timed_out",
        "cause": result.cause,
        "step": result.step,
        "newShell": result.exit.new_shell,
        "shellLost": result.exit.shell_lost,
    }


def cut_body(cut: Cut) -> Json:
    return {
        "stream": "stderr" if cut.stream == "stderr" else "stdout",
        "offset": cut.offset,
        "size": cut.size,
    }


class _Relay:
    """One caller's stream of a command: an event for its start, its output, and its result."""

    def __init__(self, service: Service, guest: Guest, stream: Stream, *, merged: bool = False) -> None:
        self._service = service
        self._sandbox_id = guest.sandbox_id
        self._stream = stream
        self._own_words = Kind.DATA if merged else Kind.STDERR
        self._command_id = f"{guest.sandbox_id}-{new_id()}"  # A cluster's gateway finds the node by it.
        self._began = time.monotonic()

    async def begin(self, start: Json) -> None:
        await self._stream.event({"commandID": self._command_id, "sandboxID": self._sandbox_id} | start)

    async def say(self, line: bytes) -> None:
        await self._stream.data(line, self._own_words)

    async def follow(self, running: RunningCommand) -> Json:
        self._service.commands[self._command_id] = running.process
        try:
            await self.begin(_start_of(running.process))
            async for piece in running:
                if isinstance(piece, Cut):
                    await self._stream.event({"cut": cut_body(piece)})
                else:
                    await self._stream.data(
                        piece.data, Kind.STDERR if piece.stream == "stderr" else Kind.DATA
                    )
            return await self.end(await running.wait())
        finally:
            del self._service.commands[self._command_id]

    async def end(self, result: Result) -> Json:
        sandboxes, seconds = self._service.node.sandboxes, time.monotonic() - self._began
        if result.status and (cause := await sandboxes.failed_read(self._sandbox_id, within=seconds)):
            await self.say(f"aenv: {cause}\n".encode(errors="replace"))
            return result_body(result) | {"hostFault": "store_unavailable"}
        return result_body(result)


def _attached(request: Request, command_id: str) -> Process:
    service = service_of(request)
    is_seen = not current_project() or service.node.sandboxes.get(command_id.partition("-")[0])
    if is_seen and (process := service.commands.get(command_id)):
        return process
    raise Conflict("the command has ended")


@router.post("/commands/{command_id}/input", status_code=204)
@about_command
async def send_input(command_id: str, request: Request, close: bool = False) -> Response:
    """Pass the body on as fast as the command takes it. With `close`, its input then ends."""
    try:
        process = _attached(request, command_id)
        async for data in request.stream():
            await process.write(data)
        if close:
            process.close_stdin()
    except Conflict as error:
        refusal = error_response(error)
        if "content-length" not in request.headers:
            refusal.headers["Connection"] = "close"  # The body may have no end.
        return refusal
    return Response(status_code=204)


@router.post("/commands/{command_id}/signal", status_code=204)
@about_command
async def send_signal(command_id: str, body: Signal, request: Request) -> None:
    """Signal the command's process group. SIGKILL ends all its descendants."""
    _attached(request, command_id).signal(body.signal, group=True)


@router.post("/commands/{command_id}/size", status_code=204)
@about_command
async def resize(command_id: str, body: Size, request: Request) -> None:
    _attached(request, command_id).resize(body.columns, body.rows)
