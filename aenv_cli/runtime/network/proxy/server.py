"""The proxy's process: it obeys the node of the moment, and serves on while there is none."""

import asyncio
import logging
import os
import resource
import socket
import sys
from contextlib import closing, suppress

import uvloop

from aenv_cli.runtime.network import kernel
from aenv_cli.runtime.network.proxy.commons import Commons
from aenv_cli.runtime.network.proxy.listener import Listener
from aenv_cli.runtime.network.proxy.protocol import LINE_LIMIT, Reply, Request

log = logging.getLogger(__name__)

_REVIEW_SECONDS = 5


class Server:
    def __init__(self) -> None:
        self._commons = Commons()
        self._listeners: dict[str, Listener] = {}
        self._nodes = 0
        self._node_left = asyncio.Event()

    async def run(self, control: socket.socket) -> None:
        await asyncio.start_unix_server(self._obey, sock=control, limit=LINE_LIMIT)
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._node_left.wait(), _REVIEW_SECONDS)
            self._node_left.clear()
            # With no node to say so, a slot that is gone shows that its machine is.
            slots = (listener.tenant.namespace for listener in self._listeners.values())
            if not self._nodes and not any(map(kernel.is_namespace, slots)):
                return

    async def _obey(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._nodes += 1
        try:
            with closing(writer), suppress(ConnectionError):
                while (line := await reader.readline()).endswith(b"\n"):
                    reply = await self._apply(Request.model_validate_json(line))
                    writer.write(reply.model_dump_json().encode() + b"\n")
        finally:
            self._nodes -= 1
            self._node_left.set()

    async def _apply(self, request: Request) -> Reply:
        if request.surroundings:
            self._commons.surroundings = request.surroundings
        if request.supplies:
            self._commons.take(request.supplies)
        journals, error = {name: one.tenant.journal for name, one in self._listeners.items()}, ""
        for machine, assignment in request.machines.items():
            try:
                if assignment is None:
                    if listener := self._listeners.pop(machine, None):
                        await listener.close()
                elif listener := self._listeners.get(machine):
                    listener.reassign(assignment)
                else:
                    self._listeners[machine] = Listener(self._commons, assignment)
            except OSError as cause:
                error = f"cannot serve machine {machine}: {cause}"
                log.error("%s", error)
        return Reply(
            machines=tuple(self._listeners) if request.surroundings else (),
            entries={name: entries for name, journal in journals.items() if (entries := journal.take())},
            error=error,
        )


def main() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    # A core dump would put the secrets on the disk.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    uvloop.new_event_loop().run_until_complete(Server().run(socket.socket(fileno=os.dup(sys.stdin.fileno()))))
    os._exit(0)  # Whatever is still open belongs to a slot that is gone.
