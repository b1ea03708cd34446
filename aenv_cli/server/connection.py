"""What ASGI lacks: a bound on a request's head, word of a client's leaving, hanging up, and bare bytes."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from httptools import HttpParserUpgrade
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from aenv_cli.server.idle_connections import IdleConnections

HEAD_LIMIT = 128 << 10
HEAD_SECONDS = 120
_CONNECTION = "aenv.connection"


class Connection(HttpToolsProtocol):
    def __init__(self, *args: Any, idle: IdleConnections, **options: Any) -> None:
        super().__init__(*args, **options)
        self._idle = idle
        self.lost = False
        self.dependants: set[asyncio.Task[Any]] = set()
        # None while a body is being read.
        self._head_size: int | None = 0
        self._in_same_head = False
        self._head_timer: asyncio.TimerHandle | None = None
        # Whether the request asked to go on as a bare TCP stream, as Docker's clients do.
        self.is_upgrade = False
        self.is_taken_over = False
        # What arrives once the connection has left HTTP.
        self._bare: asyncio.StreamReader | None = None
        self._parsing = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()
        self._note_idle()

    def on_response_complete(self) -> None:
        has_next = bool(self.pipeline)
        super().on_response_complete()
        if not has_next:
            self._note_idle()

    def _note_idle(self) -> None:
        if self.client and not self.transport.is_closing():  # A unix socket's has no address.
            self._idle.add(self.transport, self.client[0])

    def _await_head(self) -> None:
        self._head_timer = self._head_timer or self.loop.call_later(HEAD_SECONDS, self.transport.close)

    def _stop_awaiting_head(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None

    def data_received(self, data: bytes) -> None:
        if self._bare:
            self._bare.feed_data(data)
        else:
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        head_size = self._head_size
        self._in_same_head = head_size is not None
        self._parsing = data
        super().data_received(data)
        self._parsing = b""
        if self._in_same_head and head_size is not None:
            self._await_head()
            self._head_size = head_size + len(data)
            if self._head_size > HEAD_LIMIT:
                self.send_400_response(f"The request's headers are over the limit of {HEAD_LIMIT >> 10} KiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(Scope, self.scope)[_CONNECTION] = self

    def on_headers_complete(self) -> None:
        self._head_size, self._in_same_head = None, False
        self._stop_awaiting_head()
        self._idle.discard(self.transport)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_size = 0
        super().on_message_complete()

    def _unsupported_upgrade_warning(self) -> None:
        """uvicorn calls this while it handles the parser's exception, which says where HTTP ended."""
        upgrade = sys.exception()
        if self._get_upgrade() == b"tcp" and isinstance(upgrade, HttpParserUpgrade):
            self.is_upgrade, self.cycle.keep_alive = True, False
            self._leave_http().feed_data(self._parsing[upgrade.args[0] :])
        else:
            super()._unsupported_upgrade_warning()

    def _leave_http(self) -> asyncio.StreamReader:
        if not self._bare:
            self.flow.resume_reading()
            self._bare = asyncio.StreamReader()
            self._bare.set_transport(self.transport)
        return self._bare

    def take_over(self) -> asyncio.StreamReader:
        """Return what the client sends from here on. The caller answers on the transport, and closes it."""
        self.is_taken_over = self.cycle.disconnected = True
        reader = self._leave_http()
        if self.lost:
            reader.feed_eof()
        return reader

    def eof_received(self) -> bool:  # type: ignore[override]
        if self._bare:
            self._bare.feed_eof()
        return self.is_taken_over and self.transport.can_write_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_awaiting_head()
        self._idle.discard(self.transport)
        self.lost = True
        if self._bare:
            self._bare.feed_eof()
        for task in self.dependants:
            task.cancel()


def connection_of(scope: Scope) -> Connection:
    connection: Connection = scope[_CONNECTION]
    return connection


@contextmanager
def while_connected(scope: Scope) -> Iterator[None]:
    """Leave the block quietly when the client goes away."""
    connection = connection_of(scope)
    task = asyncio.current_task()
    assert task
    connection.dependants.add(task)
    if connection.lost:
        task.cancel()
    try:
        yield
    except asyncio.CancelledError:
        if not connection.lost or task.uncancel():
            raise
    finally:
        connection.dependants.discard(task)


def cut_short(scope: Scope) -> None:
    """Close the connection after what was sent, so that the client sees that the response is not whole."""
    connection = connection_of(scope)
    if connection.is_taken_over:
        return
    connection.cycle.disconnected = True  # Else uvicorn logs the unfinished response as our mistake.
    connection.transport.close()
