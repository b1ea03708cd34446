"""What the runtime can ask of a guest."""

import asyncio
import errno
import shlex
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Interface
from signal import SIGKILL
from typing import Self

from aenv_cli.errors import AenvError, GuestUnresponsive, InvalidInput
from aenv_cli.runtime.agent import wire
from aenv_cli.runtime.agent.channel import (
    SLOW_CALL_SECONDS,
    Channel,
    Request,
    call,
    call_for_list,
    deadline,
    start,
)
from aenv_cli.runtime.agent.errors import (
    AgentTooOld,
    PortClosed,
    ProcessNotFound,
    UnknownUser,
    describe,
    guest_error,
)
from aenv_cli.runtime.agent.files import Files
from aenv_cli.runtime.agent.folders import FolderChannel
from aenv_cli.runtime.agent.handshake import Dial
from aenv_cli.runtime.agent.link import Link
from aenv_cli.runtime.agent.marks import ReadMarks
from aenv_cli.runtime.agent.memory import Memory
from aenv_cli.runtime.agent.models import Confinement, GuestNetwork, Identity, Metrics, Mount, User
from aenv_cli.runtime.agent.mounts import Mounts
from aenv_cli.runtime.agent.port import PortStream
from aenv_cli.runtime.agent.process import Command, CommandInfo, Completed, Process, ProcessInfo, spawn_error
from aenv_cli.runtime.agent.shells import Shells
from aenv_cli.runtime.agent.wire import Op, pack

PING_SECONDS = 10
# A guest that hangs can still be paused.
_SETTLE_SECONDS = 5
# `run` keeps the last this many bytes of each stream.
MAX_RUN_OUTPUT = 1 << 20
# A hello that waited longer than this, for a boot say, has set the clock that much behind.
_MAX_CLOCK_LAG = 0.5


class Agent:
    """One session with a guest's agent. The guest's processes outlive it; nothing else does."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._marks = ReadMarks(link)
        self.files = Files(link)
        self.memory = Memory(link)
        self.mounts = Mounts(link)
        self.shells = Shells(link)

    @classmethod
    async def connect(
        cls,
        dial: Dial,
        *,
        timeout: float,
        identity: Identity | None = None,
        serve_folders: Callable[[Self], Awaitable[None]] | None = None,
    ) -> Self:
        """Start a new session, which ends any earlier one. The refresh of `identity` rides on the hello.

        Without `serve_folders` the guest unmounts its shared folders.
        """
        agent = cls(Link(dial))
        try:
            waited = await agent._link.connect(timeout, identity, serve_folders is not None)
            if serve_folders:  # First, since a command that is starting may keep the agent waiting for one.
                await serve_folders(agent)
            if identity and waited > _MAX_CLOCK_LAG:
                await agent.refresh(identity)
        except BaseException:
            agent.close()
            raise
        return agent

    async def reconnect(self) -> None:
        """Go on over a new connection, with no byte lost. A connection that breaks does this by itself."""
        await self._link.reconnect()

    def close(self) -> None:
        """End the session. Pending and later calls and streams raise GuestUnresponsive."""
        self._marks.send()
        self._link.close()

    @property
    def closed(self) -> bool:
        """Whether the session has ended for good."""
        return self._link.closed

    def supports(self, op: Op) -> bool:
        """Whether this guest's agent has an operation. Asking for one that it lacks raises AgentTooOld."""
        return self._link.supports(op)

    def folder_channel(self, on_request: Callable[[FolderChannel, int, bytes], None]) -> FolderChannel:
        return FolderChannel(self._link, on_request)

    async def setup(
        self, *, drives: Sequence[Mount] = (), network: GuestNetwork | None, init: str = ""
    ) -> None:
        """Mount the root disk and the rest, once per boot. `init` is the command line of the image's init."""
        try:
            init_argv = shlex.split(init)
        except ValueError as error:
            raise InvalidInput(f"cannot read the init command {init!r}: {error}") from None
        payload = b"".join(
            (
                pack(len(drives)),
                *(drive.encode() for drive in drives),
                (network or GuestNetwork("0.0.0.0", 0, "", "")).encode(),
                pack(len(init_argv), *init_argv),
            )
        )
        request = Request(Op.SETUP, payload, "set up the guest")
        async with deadline(request.action):
            with closing(await Channel.open(self._link, request)) as channel:
                await channel.until(lambda: False)
        if channel.errno:
            raise guest_error(f"{request.action}: cannot {channel.failed_step}", channel.errno)

    async def refresh(self, identity: Identity) -> None:
        """Set the clock and the hostname, and reseed the kernel's random numbers."""
        await call(self._link, Request(Op.REFRESH, identity.encode(), "set the clock, entropy and hostname"))

    async def set_private_addresses(self, addresses: Sequence[IPv4Interface], gateway: str) -> None:
        """Give the guest exactly these addresses beside its first, each with a route to its subnet."""
        pairs = (int(part) for one in addresses for part in (one.ip, one.netmask))
        payload = pack(int(IPv4Address(gateway)), len(addresses), *pairs)
        await call(self._link, Request(Op.PRIVATE_ADDRESSES, payload, "set the guest's private addresses"))

    async def ping(self, timeout: float = PING_SECONDS) -> None:
        """Once it returns, all that was sent before it is in the guest, and so in the next snapshot."""
        await call(self._link, Request(Op.PING, b"", "answer"), timeout)

    async def settle(self, *, hold: bool) -> None:
        """Let the guest learn how far its commands have been read, ahead of a snapshot.

        With `hold`, none is started or read further until `release`, so a pause cuts at exactly that byte.
        """
        if not self.supports(Op.MARK_READ):
            return
        self._link.hold(hold)
        self._marks.send(with_taken=True)
        if self._link.unacknowledged:
            with suppress(AenvError):
                await self.ping(_SETTLE_SECONDS)

    def release(self) -> None:
        self._link.hold(False)

    async def sync(self) -> None:
        await call(self._link, Request(Op.SYNC, b"", "sync the disks"), SLOW_CALL_SECONDS)

    async def drop_caches(self) -> None:
        """Sync, then free the page cache."""
        await call(self._link, Request(Op.DROP_CACHES, b"", "drop the caches"), SLOW_CALL_SECONDS)

    async def end_processes(self) -> None:
        """Kill all but the agent, and return once they are gone. An image's init takes the machine along."""

        def error(action: str, number: int) -> AenvError:
            return GuestUnresponsive(f"cannot {action}: {describe(number)}")

        await call(self._link, Request(Op.END_PROCESSES, b"", "end the guest's processes", error))

    async def metrics(self) -> Metrics:
        return Metrics.decode(
            await call(self._link, Request(Op.METRICS, b"", "report metrics"), PING_SECONDS)
        )

    async def user(self, name: str) -> User:
        """Resolve "name|uid[:group|gid]" as `spawn` does."""

        def error(action: str, number: int) -> AenvError:
            return UnknownUser(name) if number == errno.ENOENT else guest_error(action, number)

        return User.decode(await call(self._link, Request(Op.USER, pack(name), f"look up {name!r}", error)))

    async def confine(self, confinement: Confinement) -> None:
        """It holds for the commands that start from now on, until the guest boots again."""
        await call(self._link, Request(Op.CONFINE, confinement.encode(), "limit the sandbox's commands"))

    async def spawn(self, command: Command, *, until_eof: bool = False) -> Process:
        """Start a command in a session and process group of its own.

        Its output ends with its exit, as in Docker. With `until_eof` it goes on while children hold the
        pipes, unless a signal was the end.
        """
        request = command.request(until_eof)
        if command.merge_output and not self.supports(Op.START):
            raise AgentTooOld("merge a command's output")
        await self._link.wait_while_held()
        channel = await start(self._link, request)
        if channel.started is None:
            raise spawn_error(command, channel)
        return Process(channel, self._marks)

    async def follow(
        self,
        command_id: str,
        *,
        pid: int = 0,
        position: int | None = None,
        is_hint: bool = False,
        until_eof: bool = False,
    ) -> Process:
        """Listen to the command with the ID, or else the pid, from `position` or its first unread byte.

        A hint is a position that counts only if this guest has sent that much. After a rollback it has not.
        """
        name = command_id or f"with the pid {pid}"

        def error(action: str, number: int) -> AenvError:
            if number == errno.ESRCH:
                return ProcessNotFound(
                    f"the sandbox has no command {name}", hint="`aenv top SANDBOX` lists its commands"
                )
            return guest_error(action, number)

        given = wire.FOLLOW_FROM_HINT if is_hint else wire.FOLLOW_FROM_POSITION
        origin = wire.FOLLOW_FROM_UNREAD if position is None else given
        payload = pack(command_id, pid, origin) + (position or 0).to_bytes(8, "little")
        self._marks.send()
        channel = await start(
            self._link, Request(Op.FOLLOW, payload, f"attach to command {name}", error, until_eof)
        )
        if channel.started is None:
            channel.check()
        return Process(channel, self._marks)

    async def commands(self) -> list[CommandInfo]:
        """List those with an ID that run, or whose exit nobody has read, in the order of their start."""
        self._marks.send()
        request = Request(Op.COMMANDS, b"", "list the commands")
        found = await call_for_list(self._link, request, CommandInfo.decode)
        return sorted(found, key=lambda info: info.started_ns)

    async def attach(self, pid: int, *, until_eof: bool = False) -> Process:
        """Overhear a spawned process from now on. One of the last 256 to exit still gives its exit."""

        def error(action: str, number: int) -> AenvError:
            if number == errno.ESRCH:
                return ProcessNotFound(f"no command of the sandbox has the pid {pid}")
            return guest_error(action, number)

        channel = await start(self._link, Request(Op.ATTACH, pack(pid), f"attach to {pid}", error, until_eof))
        if channel.started is None:
            channel.check()
        return Process(channel)

    async def processes(self) -> list[ProcessInfo]:
        """List the live processes that `spawn` started, in this session or an earlier one."""
        request = Request(Op.PROCESSES, b"", "list the processes")
        found = await call_for_list(self._link, request, ProcessInfo.decode)
        return sorted(found, key=lambda info: info.pid)

    async def run(self, command: Command, stdin: bytes = b"") -> Completed:
        """Run a command to its exit. Cancelling the call kills the command's process group."""
        process = await self.spawn(replace(command, stdin=True) if stdin else command)
        feeding = asyncio.create_task(_feed(process, stdin))
        stdout, stderr = bytearray(), bytearray()
        try:
            async for output in process:
                kept = stderr if output.stream == "stderr" else stdout
                kept += output.data
                del kept[:-MAX_RUN_OUTPUT]
            return Completed((await process.wait()).status, bytes(stdout), bytes(stderr))
        except BaseException:
            process.signal(SIGKILL, group=True)
            raise
        finally:
            feeding.cancel()
            process.detach()

    async def dial_port(self, port: int) -> PortStream:
        """Connect to a TCP port of the guest: on 127.0.0.1, else on ::1, else on eth0's address."""
        if not 0 < port <= 0xFFFF:
            raise InvalidInput(f"{port} is not a port", hint="ports go from 1 to 65535")
        channel = await start(self._link, Request(Op.DIAL, pack(port), f"reach port {port}", _port_error))
        if channel.started is None:
            channel.check()
        return PortStream(channel)


def _port_error(action: str, number: int) -> AenvError:
    return PortClosed(
        f"cannot {action}: {describe(number)}", hint="check that a program of the sandbox listens there"
    )


async def _feed(process: Process, data: bytes) -> None:
    # A command need not read its input, and a broken link is reported by the side that reads.
    if data:
        with suppress(AenvError):
            await process.write(data)
        process.close_stdin()
