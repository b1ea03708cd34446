"""One exec: a command that is described first, started later, and goes on when its client leaves."""

import asyncio
import secrets
import signal
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Annotated

from pydantic import ConfigDict, Field

from aenv_cli.errors import AenvError, Conflict, GuestUnresponsive, InvalidInput
from aenv_cli.runtime.agent import (
    BadWorkingDirectory,
    Command,
    CommandNotFound,
    InputClosed,
    NotExecutable,
    Process,
)
from aenv_cli.runtime.agent.channel import CALL_SECONDS
from aenv_cli.runtime.commands import RunningCommand
from aenv_cli.runtime.machine.guest import Guest
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.projects import current_project
from aenv_cli.runtime.records import KILLED
from aenv_cli.server.docker.errors import message_of, named
from aenv_cli.server.docker.routing import Body
from aenv_cli.server.views import Text

_CANNOT_RUN, _NOT_FOUND = 126, 127
_CHILDREN_SECONDS = 2
# By their causes: the interruptions that a command survives, but that this node cannot follow it through.
_OUT_OF_REACH = {
    "moved": "the container is moving to another node, where the command goes on",
    "node_stopping": "the node is stopping, and has paused the command with its container",
}

_Side = Annotated[int, Field(ge=0, le=0xFFFF)]
# Rows and columns.
ConsoleSize = tuple[_Side, _Side]
Show = Callable[[str, bytes], Awaitable[None]]


class ExecConfig(Body):
    model_config = ConfigDict(extra="ignore")

    cmd: list[Text] = []
    env: list[Text] = []
    working_dir: Text = ""
    user: Text = ""
    tty: bool = False
    console_size: ConsoleSize = (0, 0)
    attach_stdin: bool = False
    attach_stdout: bool = False
    attach_stderr: bool = False
    detach_keys: str = ""
    privileged: bool = False


class Execution:
    def __init__(self, node: Node, sandbox_id: str, config: ExecConfig) -> None:
        # A cluster's gateway finds the node by its beginning.
        self.id = sandbox_id + secrets.token_hex(32)[len(sandbox_id) :]
        self.sandbox_id = sandbox_id
        self.project = current_project()
        self.config = config
        self.size = sum(map(len, (*config.cmd, *config.env, config.working_dir, config.user)))
        self.is_started = False
        self.pid = 0
        self.exit_code: int | None = None
        # Why the command did not start, in Docker's words.
        self.failure: AenvError | None = None
        # The command goes on out of this node's reach, so it has no status to report.
        self.is_lost = False
        # Where the output goes, while a client is attached.
        self.show: Show | None = None
        self._node = node
        self._reached: tuple[Guest, Process] | None = None
        # It is clear while the command starts, and while its sandbox is paused.
        self._settled = asyncio.Event()
        self._has_input_ended = self._is_input_under_way = False

    @property
    def is_running(self) -> bool:
        return self.is_started and self.exit_code is None

    async def until_spawned(self) -> None:
        if self.is_started and not self.pid:
            await self._settled.wait()

    async def run(self) -> None:
        """Run the command to its end, and record that. It raises nothing."""
        try:
            self.exit_code = await self._follow()
        except Exception as failure:
            error = named(failure)
            self.exit_code = KILLED if self.pid else _status_of_failed_start(error)
            if not self.pid:
                # Harnesses tell the engine's failure from the command's by these words, on this stream.
                text = f"OCI runtime exec failed: exec failed: {_why_not_started(error, self.config)}"
                self.failure = InvalidInput(text)
                await self._show("stdout", f"{text}\r\n".encode(errors="replace"))
            elif error.cause in _OUT_OF_REACH:
                self.is_lost = True
                await self._warn(_OUT_OF_REACH[error.cause])
            elif error.cause not in ("stopped", "removed"):
                await self._warn(message_of(error))
        finally:
            self._settled.set()

    async def _follow(self) -> int:
        node, cut, began = self._node, None, time.monotonic()
        while True:
            try:
                async with (
                    node.sandboxes.guest(self.sandbox_id, attend=bool(self.show), explain=True) as guest,
                    await (self._take_up(guest, cut) if cut else self._start(guest)) as running,
                ):
                    cut = running
                    status = await self._show_to_end(guest, running)
                    break
            except Conflict as error:
                if error.cause != "paused" or not cut:
                    raise
            await self._until_resumed()
        seconds = time.monotonic() - began
        if status and (cause := await node.sandboxes.failed_read(self.sandbox_id, within=seconds)):
            await self._warn(cause)
        return status

    async def _start(self, guest: Guest) -> RunningCommand:
        commands, command = self._node.commands, _command(guest, self.config)
        try:
            return await commands.start(guest, command, until_eof=True)
        except (CommandNotFound, NotExecutable) as error:
            await commands.could_not_run(guest, command, error)
            raise

    async def _take_up(self, guest: Guest, cut: RunningCommand) -> RunningCommand:
        running = await self._node.commands.attach(
            guest, cut.id, pid=self.pid, position=cut.process.position, until_eof=True
        )
        if running.process.lost:
            await self._warn(f"{running.process.lost} bytes of output were lost in a pause")
        if self._is_input_under_way and not self.config.tty:
            await self._warn("a pause cut the command's input, so the command is killed")
            running.process.signal(signal.SIGKILL, group=True)
        return running

    async def _show_to_end(self, guest: Guest, running: RunningCommand) -> int:
        self.pid, self._reached = running.process.pid, (guest, running.process)
        self._settled.set()
        leaving = asyncio.create_task(_leave_children(running.process))
        try:
            if self._has_input_ended and self.config.attach_stdin:
                running.process.close_stdin()
            async for output in running.process:
                await self._show("stderr" if output.stream == "stderr" else "stdout", output.data)
            return (await running.wait()).status
        finally:
            leaving.cancel()
            self._reached = None
            self._settled.clear()

    async def _until_resumed(self) -> None:
        async with aclosing(self._node.events.read()) as events:
            while self._node.sandboxes.find(self.sandbox_id).status == "paused":
                await anext(events)

    async def _show(self, stream: str, data: bytes) -> None:
        is_wanted = self.config.attach_stderr if stream == "stderr" else self.config.attach_stdout
        if self.show and is_wanted:
            await self.show(stream, data)

    async def _warn(self, text: str) -> None:
        if self.show:
            await self.show("stderr", f"aenv: {text}\r\n".encode(errors="replace"))

    async def _process(self) -> tuple[Guest, Process]:
        while self.is_running and not self._reached:
            await self._settled.wait()
        if not self._reached:
            raise InputClosed(f"exec {self.id} is not running")
        return self._reached

    async def write(self, data: bytes) -> None:
        guest, process = await self._process()
        self._is_input_under_way = True
        with suppress(GuestUnresponsive):  # `run` learns why.
            with suppress(InputClosed):
                await process.write(data)
            # The answer shows that the guest has all of it, and so would a snapshot.
            await guest.agent.ping(CALL_SECONDS)
            self._is_input_under_way = False

    def end_input(self) -> None:
        self._has_input_ended = True
        if self._reached and self.config.attach_stdin:
            with suppress(GuestUnresponsive):
                self._reached[1].close_stdin()

    async def resize(self, columns: int, rows: int) -> None:
        _, process = await self._process()
        process.resize(columns, rows)


async def _leave_children(process: Process) -> None:
    """As in Docker, a child that outlives the command, such as a `tee`, has a moment for its last output."""
    with suppress(AenvError):
        await process.wait()
        await asyncio.sleep(_CHILDREN_SECONDS)
        process.detach()


def _command(guest: Guest, config: ExecConfig) -> Command:
    rows, columns = config.console_size
    command = guest.command(
        config.cmd,
        cwd=config.working_dir,
        user=config.user,
        stdin=config.attach_stdin,
        pty=(columns, rows) if config.tty else None,
    )
    env = {**({"TERM": "xterm"} if config.tty else {}), **command.env}
    for name, has_value, value in (variable.partition("=") for variable in config.env):
        if has_value:
            env[name] = value
        else:
            env.pop(name, None)
    return replace(command, env=env)


def _status_of_failed_start(error: AenvError) -> int:
    return _NOT_FOUND if isinstance(error, CommandNotFound | BadWorkingDirectory) else _CANNOT_RUN


def _why_not_started(error: AenvError, config: ExecConfig) -> str:
    if not isinstance(error, CommandNotFound):
        return message_of(error)
    program = config.cmd[0]
    cause = "no such file or directory" if "/" in program else "executable file not found in $PATH"
    return f'unable to start container process: exec: "{program}": {cause}: unknown'
