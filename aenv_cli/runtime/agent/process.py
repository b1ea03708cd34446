"""Commands, and the processes that they become."""

import errno
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from aenv_cli.errors import AenvError, InvalidInput, LimitExceeded
from aenv_cli.runtime.agent import wire
from aenv_cli.runtime.agent.channel import Channel
from aenv_cli.runtime.agent.errors import (
    BadWorkingDirectory,
    CommandNotFound,
    InputClosed,
    NotExecutable,
    UnknownUser,
    describe,
    guest_error,
)
from aenv_cli.runtime.agent.wire import Reader, Type, pack

Stream = Literal["stdout", "stderr", "pty"]
_STREAMS: tuple[Stream, ...] = ("stdout", "stderr", "pty")
_MAX_TERMINAL_SIDE = 0xFFFF
_MAX_SIGNAL = 64


def _pack_size(columns: int, rows: int) -> bytes:
    if not (0 <= columns <= _MAX_TERMINAL_SIDE and 0 <= rows <= _MAX_TERMINAL_SIDE):
        raise InvalidInput(
            f"a terminal cannot have {columns} columns and {rows} rows",
            hint=f"each may be up to {_MAX_TERMINAL_SIDE}",
        )
    return pack(columns, rows)


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    # The whole environment. The agent adds HOME, USER and LOGNAME where they are missing.
    env: Mapping[str, str] = field(default_factory=dict)
    # Empty means the root folder.
    cwd: str = ""
    # "name|uid[:group|gid]"; empty means root.
    user: str = ""
    # Without it, or a terminal, the input is /dev/null.
    stdin: bool = False
    # Columns and rows.
    pty: tuple[int, int] | None = None
    tag: str = ""
    # After this many seconds of the guest's running time its process group is killed. 0 is never.
    lifetime: float = 0

    def encode(self) -> bytes:
        if not self.argv:
            raise InvalidInput("the command is empty", hint="name a program to run")
        for name in self.env:
            if not name or "=" in name:
                raise InvalidInput(f"{name!r} cannot name a variable", hint="give a name without `=`")
        if not 0 <= self.lifetime <= wire.NO_VALUE:
            raise InvalidInput(f"a command cannot run for {self.lifetime} s", hint="give 0 for no limit")
        lifetime = pack(*divmod(round(self.lifetime * 1e9), 10**9))
        flags = wire.SPAWN_STDIN * self.stdin | wire.SPAWN_PTY * (self.pty is not None)
        variables = [f"{name}={value}" for name, value in self.env.items()]
        strings = pack(self.user, self.cwd, self.tag, len(self.argv), *self.argv, len(variables), *variables)
        return pack(flags) + _pack_size(*self.pty or (0, 0)) + strings + lifetime

    @classmethod
    def decode(cls, answer: Reader) -> Self:
        flags, size = answer.u32(), (answer.u32(), answer.u32())
        user, cwd, tag, argv = answer.text(), answer.text(), answer.text(), answer.texts()
        env = dict(variable.partition("=")[::2] for variable in answer.texts())
        lifetime = (answer.u32() * 10**9 + answer.u32()) / 1e9
        pty = size if flags & wire.SPAWN_PTY else None
        return cls(argv, env, cwd, user, bool(flags & wire.SPAWN_STDIN), pty, tag, lifetime)


def spawn_error(command: Command, channel: Channel) -> AenvError:
    action, number = channel.request.action, channel.errno
    if channel.failed_step == "user":
        return UnknownUser(command.user)
    if channel.failed_step == "cwd":
        return BadWorkingDirectory(
            f"cannot {action} in {command.cwd!r}: {describe(number)}", hint="give a folder of the sandbox"
        )
    if channel.failed_step != "exec" or number in (errno.ENOMEM, errno.EAGAIN):
        return guest_error(action, number)
    if number in (errno.ENOENT, errno.ENOTDIR):
        return CommandNotFound(
            f"cannot {action}: it, or its interpreter, is not in the sandbox", hint="check its name and PATH"
        )
    if number == errno.E2BIG:
        return LimitExceeded(
            f"cannot {action}: an argument or variable is over 128 KiB, or all are over 2 MiB",
            hint="pass large data in a file or on standard input",
        )
    return NotExecutable(
        f"cannot {action}: {describe(number)}", hint="it must be an executable program, or a script with `#!`"
    )


class ProcessInfo(NamedTuple):
    pid: int
    command: Command

    @classmethod
    def decode(cls, answer: Reader) -> Self:
        return cls(answer.u32(), Command.decode(answer))


class Output(NamedTuple):
    stream: Stream
    data: bytes


class Exit(NamedTuple):
    """Either an exit code, with the signal 0, or the fatal signal, with the code -1."""

    code: int
    signal: int

    @property
    def status(self) -> int:
        return 128 + self.signal if self.signal else self.code


class Completed(NamedTuple):
    # As a shell gives it: 128 plus the number of a fatal signal.
    exit_code: int
    stdout: bytes
    stderr: bytes


class Process:
    """A listener to a process. Read its output or detach: once a window is unread, the process blocks."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        started = Reader(channel.started or b"")
        self.pid = started.u32()
        flags = started.u32()
        self.has_pty = bool(flags & wire.SPAWN_PTY)
        self._has_input = bool(flags & wire.SPAWN_STDIN)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        output = await self._channel.read()
        if output is None:
            raise StopAsyncIteration
        return Output(_STREAMS[output[0]], output[1])

    async def wait(self) -> Exit:
        """Return the exit, which is reported after all output that was written before it."""
        await self._channel.until(lambda: self._channel.wait_status is not None)
        status = self._channel.wait_status
        if status is None:
            self._channel.check()
            raise AenvError(f"cannot wait for process {self.pid}: it was detached", hint="attach to it again")
        signal = status & wire.SIGNAL_MASK
        return Exit(-1, signal) if signal else Exit(status >> 8 & 0xFF, 0)

    async def write(self, data: bytes) -> None:
        """Send input, waiting while the process is slow to take it. Raises InputClosed."""
        if not self._has_input:
            raise InputClosed(f"cannot send input to process {self.pid}: its standard input is not open")
        await self._channel.write(data)

    def close_stdin(self) -> None:
        """End the input after what was written. A terminal has no such end: write Ctrl-D to it."""
        if not self.has_pty:
            self._channel.write_eof()

    def resize(self, cols: int, rows: int) -> None:
        self._channel.link.send(Type.RESIZE, payload=pack(self.pid) + _pack_size(cols, rows))

    def signal(self, sig: int, *, group: bool = False) -> None:
        """Signal the process or its group. It works after `detach`, and does nothing once they are gone."""
        if not 0 <= sig <= _MAX_SIGNAL:
            raise InvalidInput(f"{sig} is not a signal", hint=f"signals go up to {_MAX_SIGNAL}")
        self._channel.link.send(Type.SIGNAL, payload=pack(self.pid, sig, group))

    def detach(self) -> None:
        """Stop listening. The process goes on, with its input open and its output dropped."""
        self._channel.close()
