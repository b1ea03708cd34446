"""TCP ports of the host that lead to ports of sandboxes. A pause leaves them open, and a stop closes them."""

import asyncio
import logging
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial

from aenv_cli.errors import AenvError, Conflict
from aenv_cli.runtime.agent import PortStream
from aenv_cli.runtime.records import PublishedPort, Sandbox
from aenv_cli.runtime.sandbox.connections import PortConnections
from aenv_cli.runtime.sandbox.records import SandboxRecords
from aenv_cli.runtime.sandbox.service import Sandboxes
from aenv_cli.runtime.tasks import in_background

log = logging.getLogger(__name__)

_CHUNK = 256 << 10


class PublishedPorts:
    def __init__(self, records: SandboxRecords, sandboxes: Sandboxes, connections: PortConnections) -> None:
        self._records = records
        self._sandboxes = sandboxes
        self._connections = connections
        self._reserved: dict[PublishedPort, socket.socket] = {}
        self._servers: dict[str, dict[PublishedPort, asyncio.Task[object]]] = {}

    def start(self) -> None:
        self._records.on_change.add(self._follow)
        for sandbox in self._records.with_ports():
            self._follow(sandbox.id, sandbox)

    @contextmanager
    def reserving(self, ports: Iterable[PublishedPort]) -> Iterator[tuple[PublishedPort, ...]]:
        """Take the ports for a sandbox that is about to start, and yield them with each 0 made a number."""
        with ExitStack() as stack:
            taken = []
            for port in ports:
                is_ephemeral = port.is_ephemeral or not port.host_port
                listener = _listen(port.model_copy(update={"host_port": 0}) if is_ephemeral else port)
                bound = {"host_port": listener.getsockname()[1], "is_ephemeral": is_ephemeral}
                taken.append(port.model_copy(update=bound))
                self._reserved[taken[-1]] = listener
                stack.callback(self._release, taken[-1])
            yield tuple(taken)

    def _release(self, port: PublishedPort) -> None:
        if listener := self._reserved.pop(port, None):
            listener.close()

    def _follow(self, sandbox_id: str, sandbox: Sandbox | None) -> None:
        """A port that another program has taken is tried again at each change of its sandbox."""
        if sandbox is None or not sandbox.has_ports_open:
            for server in self._servers.pop(sandbox_id, {}).values():
                server.cancel()
            return
        for port in self.closed(sandbox):
            try:
                listener = self._reserved.pop(port, None) or _listen(port)
            except AenvError as error:
                log.warning("%s", error, extra={"sandbox": sandbox_id})
                continue
            server = in_background(self._serve(listener, sandbox_id, port), f"serve port {port.host_port}")
            server.add_done_callback(partial(_close, listener))
            self._servers.setdefault(sandbox_id, {})[port] = server

    def closed(self, sandbox: Sandbox) -> list[PublishedPort]:
        wanted = sandbox.options.ports if sandbox.has_ports_open else ()
        return [port for port in wanted if port not in self._servers.get(sandbox.id, ())]

    async def close(self) -> None:
        self._records.on_change.remove(self._follow)
        servers = [server for ports in self._servers.values() for server in ports.values()]
        for server in servers:
            server.cancel()
        await asyncio.gather(*servers, return_exceptions=True)

    async def _serve(self, listener: socket.socket, sandbox_id: str, port: PublishedPort) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            in_background(self._forward(sandbox_id, port.guest_port, reader, writer), "forward a connection")

        with closing(await asyncio.start_server(accept, sock=listener, backlog=socket.SOMAXCONN)):
            await asyncio.Event().wait()

    async def _forward(
        self, sandbox_id: str, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with closing(writer), suppress(AenvError, OSError), self._connections.admitting(sandbox_id):
            wake = self._sandboxes.find(sandbox_id).options.auto_resume
            async with self._sandboxes.guest(sandbox_id, wake=wake) as guest:
                with closing(await guest.agent.dial_port(port)) as stream:
                    await _relay(stream, reader, writer)


async def _relay(stream: PortStream, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Each direction ends on its own, so that a half-closed connection still gets its answer."""

    async def inwards() -> None:
        # What the guest has answered is still passed on after it stops reading.
        with suppress(AenvError):
            while data := await reader.read(_CHUNK):
                await stream.write(data)
            stream.write_eof()

    async def outwards() -> None:
        while (data := await stream.read()) and not writer.is_closing():
            writer.write(data)
            await writer.drain()
        if not writer.is_closing():
            writer.write_eof()

    directions = [asyncio.create_task(inwards()), asyncio.create_task(outwards())]
    try:
        await asyncio.gather(*directions)
    finally:
        for direction in directions:
            direction.cancel()


def _close(listener: socket.socket, _: object) -> None:
    listener.close()


def _listen(port: PublishedPort) -> socket.socket:
    family = socket.AF_INET6 if ":" in port.address else socket.AF_INET
    try:
        return socket.create_server((port.address, port.host_port), family=family)
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0].lower()
        raise Conflict(
            f"cannot publish {port.address}:{port.host_port}: {cause}",
            hint=f"choose another; `-p {port.guest_port}` takes a free one",
        ) from None
