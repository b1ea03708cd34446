"""The proxy's socket in one slot, to which the firewall there redirects the guest's connections."""

import asyncio
import logging
import socket

from aenv_cli.runtime.network import kernel
from aenv_cli.runtime.network.addresses import GATEWAY
from aenv_cli.runtime.network.proxy.commons import Commons
from aenv_cli.runtime.network.proxy.connection import Connection
from aenv_cli.runtime.network.proxy.protocol import Assignment
from aenv_cli.runtime.network.proxy.tenant import Tenant
from aenv_cli.runtime.network.routing import Routing
from aenv_cli.runtime.network.rulesets import PROXY_PORT

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
_RETRY_SECONDS = 1


class Listener:
    def __init__(self, commons: Commons, assignment: Assignment) -> None:
        self.tenant = Tenant(commons, assignment)
        self._loop = asyncio.get_running_loop()
        self._connections: dict[asyncio.Task[None], Connection] = {}
        with kernel.inside(assignment.namespace), Routing() as routing:
            # The firewall's refusals of our own connections come back over loopback.
            routing.bring_up(socket.if_nametoindex("lo"))
            # The slot's next guest may be a clone, which takes the same ports.
            kernel.set_sysctl("ipv4/tcp_max_tw_buckets", "0")
            self._socket = socket.create_server((GATEWAY, PROXY_PORT), backlog=MAX_CONNECTIONS)
        self._socket.setblocking(False)
        self._listen()

    def reassign(self, assignment: Assignment) -> None:
        if self.tenant.rules != assignment.rules:
            self.tenant.assign(assignment)
            for task, connection in self._connections.items():
                if not connection.is_in_order(assignment.opened):
                    task.cancel()

    async def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _listen(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.add_reader(self._socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            accepted, _ = self._socket.accept()
            accepted.setblocking(False)
            connection = Connection(self.tenant, accepted)
        except (BlockingIOError, ConnectionError, FileNotFoundError):
            return
        except OSError as error:  # Without a descriptor to spare, the socket would stay readable.
            log.warning("cannot accept a connection: %s", error)
            self._loop.remove_reader(self._socket.fileno())
            self._loop.call_later(_RETRY_SECONDS, self._listen)
            return
        if len(self._connections) >= MAX_CONNECTIONS:
            connection.note("refused", f"the proxy takes {MAX_CONNECTIONS} connections at once")
            connection.close()
            return
        task = self._loop.create_task(connection.serve())
        self._connections[task] = connection
        task.add_done_callback(self._forget)

    def _forget(self, task: "asyncio.Task[None]") -> None:
        self._connections.pop(task).close()
        if not task.cancelled() and (error := task.exception()):
            log.error("a connection failed", exc_info=error)
