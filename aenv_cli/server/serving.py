"""Running a node: its sockets, its signals and its clean stop."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import cast

import uvicorn
import uvloop
from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_cli.config import Home, Settings
from aenv_cli.errors import Conflict, InvalidInput
from aenv_cli.files import socket_address
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.projects import unscoped
from aenv_cli.runtime.tasks import abandon_cancelled_transfers
from aenv_cli.server.app import create_app, gate_of
from aenv_cli.server.connection import Connection
from aenv_cli.server.context import LOCAL, Service
from aenv_cli.server.docker.hijack import hijacking
from aenv_cli.server.docker.paths import below_prefix
from aenv_cli.server.idle_connections import IdleConnections
from aenv_cli.server.logs import log_to_stderr
from aenv_cli.server.traffic import AccessTokens
from aenv_cli.server.traffic.websocket import MESSAGE_LIMIT

log = logging.getLogger(__name__)

# Streams that are still open at a stop are cut after this, and their processes are paused with the rest.
_GRACE_SECONDS = 2
_CLEAN_UP_SECONDS = 10
_TRANSFER_SECONDS = 1
_EXIT_SECONDS = 3
# Longer than clients keep an idle connection, so that none sends a request into one that we are closing.
_KEEP_ALIVE_SECONDS = 620
_PROBE_SECONDS = 120
_BACKLOG = 4096
# With the default of 700, a burst of requests sets off collections that find nothing.
_YOUNG_OBJECTS = 5000
_SWITCH_SECONDS = 0.0005


@dataclass(frozen=True)
class Listener:
    """A TCP address to serve on, beside the unix socket. Port 0 takes a free one."""

    host: str
    port: int
    api_key: str
    certificate: Path | None = None
    private_key: Path | None = None

    def url(self, bound_port: int) -> str:
        host = socket.getfqdn() if self.host in ("0.0.0.0", "::") else self.host
        return f"http{'s' * bool(self.certificate)}://{f'[{host}]' if ':' in host else host}:{bound_port}"

    def check(self) -> None:
        """Find a mistake before another node is asked to make way."""
        _listen_on_tcp(self).close()
        try:
            if self.certificate:
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.private_key)
        except OSError as error:
            raise InvalidInput(
                f"cannot load the TLS certificate and key: {error.strerror}", hint="give both as PEM files"
            ) from None


def run_node(
    home: Home,
    settings: Settings,
    listener: Listener | None = None,
    *,
    on_ready: Callable[[int], None] = lambda port: None,
) -> str:
    """Serve until SIGTERM, SIGINT or a request to stop. `on_ready` gets the TCP port, or 0.

    After a request to restart, return the Python whose aenv is to take over.
    """
    log_to_stderr()
    return uvloop.run(_serve(home, settings, listener, on_ready))


def exit_soon() -> None:
    """End this process even if a thread still waits for a store, which an orderly exit would wait for."""
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    timer.daemon = True
    timer.start()


async def _serve(
    home: Home, settings: Settings, listener: Listener | None, on_ready: Callable[[int], None]
) -> str:
    async with contextlib.AsyncExitStack() as stack:
        tcp = stack.enter_context(_listen_on_tcp(listener)) if listener else None
        if home.cluster_file.exists() and not (settings.etcd and listener):
            # On its own it could run a sandbox that another node has taken over.
            raise Conflict(
                f"{home.root} is the home of a cluster's node, which does not run",
                hint=f"start it with `aenv serve --etcd`; deleting {home.cluster_file} takes it out for good",
            )
        stopping, api_key = asyncio.Event(), listener.api_key if listener else ""
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        if settings.etcd and listener and tcp:
            from aenv_cli.cluster import Cluster
            from aenv_cli.server.gateway import Gateway

            url = settings.advertise or listener.url(tcp.getsockname()[1])
            core = await stack.enter_async_context(Core.open(home, settings))
            cluster = await stack.enter_async_context(Cluster.join(core, url))
            service = Service(cluster.node, api_key, cluster, stopping=stopping)
            tokens = AccessTokens(cluster.node.sandboxes)
            app: ASGIApp = Gateway(create_app(service, tokens), gate_of(service), cluster, api_key, tokens)
        else:
            node = await stack.enter_async_context(Node.open(home, settings))
            service = Service(node, api_key, stopping=stopping)
            app = create_app(service, AccessTokens(node.sandboxes))
        app = _afresh(hijacking(app))
        # Whoever finds the node's own socket may count on Docker's, so that one opens first.
        servers = [
            (Server(_marked_local(served), stopping), stack.enter_context(_listen_on_unix(path)))
            for path, served in ((home.docker_socket, below_prefix(app)), (home.socket, app))
        ]
        if listener and tcp:
            servers.append((Server(app, stopping, listener), tcp))
        # What was imported never becomes garbage, and walking it would stall a request now and then.
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        # Beside a busy thread, such as a merge, the loop would wait 5 ms after each system call.
        sys.setswitchinterval(_SWITCH_SECONDS)
        log.info("the node listens on %s", home.socket)
        on_ready(tcp.getsockname()[1] if tcp else 0)
        await asyncio.gather(*(server.serve([sock]) for server, sock in servers))
        await asyncio.gather(*(task for task in service.tasks if task.cancel()), return_exceptions=True)
    log.info("the node has stopped")
    return service.successor


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, stopping: asyncio.Event, listener: Listener | None = None) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=cast(type[Connection], partial(Connection, idle=IdleConnections())),
            ws="websockets-sansio",
            ws_max_size=MESSAGE_LIMIT,
            # A client that a slow guest holds back could not answer pings. TCP's keepalive finds dead ones.
            ws_ping_interval=None,
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            date_header=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
            ssl_certfile=listener.certificate if listener else None,
            ssl_keyfile=listener.private_key if listener else None,
        )
        config.load()
        super().__init__(config)
        self._stopping = stopping

    async def main_loop(self) -> None:
        await self._stopping.wait()  # uvicorn's own loop wakes ten times a second.

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn cancels the open requests without waiting. One with a clone needs the node to end it."""
        await super().shutdown(sockets)
        if cancelled := set(self.server_state.tasks):
            await asyncio.wait(cancelled, timeout=_TRANSFER_SECONDS)
            abandon_cancelled_transfers()
            await asyncio.wait(cancelled, timeout=_CLEAN_UP_SECONDS)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def _afresh(app: ASGIApp) -> ASGIApp:
    """A request's task may be made within the last one of its connection, and must not get its caller."""

    async def afresh(scope: Scope, receive: Receive, send: Send) -> None:
        with unscoped():
            await app(scope, receive, send)

    return afresh


def _marked_local(app: ASGIApp) -> ASGIApp:
    async def local(scope: Scope, receive: Receive, send: Send) -> None:
        scope[LOCAL] = True
        await app(scope, receive, send)

    return local


@contextlib.contextmanager
def _listen_on_unix(path: Path) -> Iterator[socket.socket]:
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as sock:
        with socket_address(path) as address:
            sock.bind(address)
        try:
            path.chmod(0o600)
            sock.listen(_BACKLOG)
            yield sock
        finally:
            path.unlink(missing_ok=True)


def _listen_on_tcp(listener: Listener) -> socket.socket:
    family = socket.AF_INET6 if ":" in listener.host else socket.AF_INET
    try:
        sock = socket.create_server((listener.host, listener.port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(
            f"cannot listen on {listener.host}:{listener.port}: {cause}", hint="choose another with --listen"
        ) from None
    # Connections inherit it, so that a client whose machine vanished does not hold a stream for ever.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
    return sock
