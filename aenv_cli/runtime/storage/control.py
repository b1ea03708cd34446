"""Answers the node's requests."""

import json
import logging
import socket
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from aenv_cli.errors import AenvError, Unsupported
from aenv_cli.overlaybd.source import file_error
from aenv_cli.registry.manifest import LayerChain
from aenv_cli.runtime.storage import protocol
from aenv_cli.runtime.storage.protocol import Message
from aenv_cli.runtime.storage.waits import Waits

log = logging.getLogger(__name__)

# Requests that wait for a store each keep a thread, and must leave some for the others.
MAX_CONCURRENT_REQUESTS = 8192
_SETTLE_SECONDS = 10

Methods = Mapping[str, Callable[..., Any]]
# Tells from a method and its arguments that the request will wait neither for a store nor for the disk.
IsQuick = Callable[[str, Message], bool]


def accept_each(listener: socket.socket, converse: Callable[[socket.socket], None]) -> None:
    """From now on, give each connection a thread."""

    def accept() -> None:
        while listener.fileno() >= 0:
            try:
                stream, _ = listener.accept()
                threading.Thread(target=converse, args=(stream,), name="connection", daemon=True).start()
            except (OSError, RuntimeError) as error:
                log.error("cannot accept a connection: %s", error)
                time.sleep(1)

    threading.Thread(target=accept, name="accept", daemon=True).start()


class _Request(NamedTuple):
    answered: Future[None]
    waits: Waits


class _Connection:
    def __init__(self, stream: socket.socket) -> None:
        # Of its requests that have no answer yet.
        self.waits: set[Waits] = set()
        self._stream = stream
        self._lock = threading.Lock()

    def send(self, message: Message) -> bool:
        with self._lock, suppress(OSError):
            self._stream.sendall(protocol.encode(message))
            return True
        return False


class Control:
    def __init__(self) -> None:
        self._methods: Methods = {}
        self._is_quick: IsQuick = lambda *_: False
        self.connections: set[_Connection] = set()
        self._pool = ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS, "control")
        self._lock = threading.Lock()
        self._latest: dict[str, _Request] = {}

    def listen(self, listener: socket.socket, methods: Methods, is_quick: IsQuick) -> None:
        self._methods, self._is_quick = methods, is_quick
        accept_each(listener, self._converse)

    def announce(self, notice: str, *paths: Path) -> None:
        for connection in self.connections.copy() if paths else ():
            if connection.send({notice: paths}):
                break

    def settle(self) -> None:
        """Wait for the requests in flight, such as the last seal of a node that died."""
        wait([request.answered for request in self._latest.copy().values()], _SETTLE_SECONDS)

    def waits_of(self, name: str) -> Waits | None:
        """Return those of the request in flight for an attachment."""
        request = self._latest.get(name)
        return request.waits if request else None

    def _converse(self, stream: socket.socket) -> None:
        connection = _Connection(stream)
        self.connections.add(connection)
        try:
            with suppress(ConnectionError), stream, stream.makefile("rb") as lines:
                while (line := lines.readline(protocol.MAX_LINE_BYTES)).endswith(b"\n"):
                    self._submit(connection, json.loads(line))
        finally:
            self.connections.discard(connection)
            for waits in connection.waits.copy():
                waits.abandon()

    def _submit(self, connection: _Connection, request: Message) -> None:
        name = request["arguments"].get("name")
        # To hand a request to another thread costs more than most of them do.
        if name not in self._latest and self._is_quick(request["method"], request["arguments"]):
            self._answer(connection, request, Waits(), None)
            return
        connection.waits.add(waits := Waits())
        with self._lock:
            previous = self._latest.get(name)
            if previous and request["method"] == "detach":
                previous.waits.abandon()
            future = self._pool.submit(self._answer, connection, request, waits, previous)
            if name is None:
                return
            self._latest[name] = _Request(future, waits)
        future.add_done_callback(lambda done: self._forget(name, done))

    def _forget(self, name: str, future: Future[None]) -> None:
        with self._lock:
            if (latest := self._latest.get(name)) and latest.answered is future:
                del self._latest[name]

    def _answer(
        self, connection: _Connection, request: Message, waits: Waits, previous: _Request | None
    ) -> None:
        if previous:
            wait([previous.answered])
        method, arguments = request["method"], request["arguments"]
        with waits:
            reply = self._run(method, arguments)
        connection.waits.discard(waits)
        delivered = connection.send({"id": request["id"], **reply})
        if not delivered and method.startswith(("attach_", "reserve_")) and "result" in reply:
            self._run("detach", {"name": arguments["name"]})

    def _run(self, method: str, arguments: Message) -> Message:
        try:
            if method not in self._methods:
                raise Unsupported(f"the storage process cannot {method}", hint="run `aenv daemon stop`")
            if "volume" in arguments:
                arguments["chain"] = LayerChain(**arguments.pop("volume"))
            return {"result": self._methods[method](**arguments)}
        except AenvError as error:
            return protocol.failure(error)
        except OSError as error:
            return protocol.failure(file_error(method.replace("_", " "), error))
        except Exception as error:
            log.exception("%s failed", method)
            return protocol.failure(AenvError(f"the storage process failed in {method}: {error!r}"))
