"""Carrying bytes between two connections. Each reads only as fast as the other can write."""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import cast

_EARLY_LIMIT = 64 << 10
_RESET_AT_CLOSE = struct.pack("ii", 1, 0)


def reset_at_close(connection: socket.socket) -> None:
    """A plain close would let half an answer pass for a whole one."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_AT_CLOSE)


class End(asyncio.Protocol):
    """It can be read like a stream, until `relay` sends the rest to a peer."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.closed = asyncio.Event()
        self._early = b""
        self._news = asyncio.Event()
        self._peer: End | None = None
        self._forward: Callable[[bytes], object] = self._keep
        self._has_ended = self._is_broken = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._forward(data)

    def _keep(self, data: bytes) -> None:
        self._early += data
        self._news.set()
        if len(self._early) > _EARLY_LIMIT:
            self.transport.pause_reading()

    def eof_received(self) -> bool:
        self._has_ended = True
        self._news.set()
        self._pass_the_end()
        return self.transport.can_write_eof()

    def connection_lost(self, error: Exception | None) -> None:
        self._has_ended, self._is_broken = True, error is not None
        self._news.set()
        self.closed.set()
        self._pass_the_end()

    def pause_writing(self) -> None:
        if self._peer and not self._peer.transport.is_closing():
            self._peer.transport.pause_reading()

    def resume_writing(self) -> None:
        if self._peer and not self._peer.transport.is_closing():
            self._peer.transport.resume_reading()

    async def heard(self, size: int = 1) -> bool:
        """Wait for so many bytes. Return False if it ends first."""
        while len(self._early) < size and not self._has_ended:
            self._news.clear()
            await self._news.wait()
        return len(self._early) >= size

    async def read(self, size: int) -> bytes:
        if not await self.heard(size):
            raise ConnectionError("it hung up")
        data, self._early = self._early[:size], self._early[size:]
        return data

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def reset(self) -> None:
        if not self.closed.is_set():
            if connection := self.transport.get_extra_info("socket"):
                reset_at_close(connection)
            self.transport.abort()

    def _begin(self) -> None:
        early, self._early = self._early, b""
        if not self.transport.is_closing():
            self.transport.resume_reading()
        if early:
            self._forward(early)
        if self._has_ended:
            self._pass_the_end()

    def _pass_the_end(self) -> None:
        peer = self._peer
        if peer is None or peer.transport.is_closing():
            return
        if self._is_broken:
            peer.reset()
        elif self.closed.is_set() or peer._has_ended or not peer.transport.can_write_eof():
            peer.transport.close()
        else:
            peer.transport.write_eof()


async def relay(
    guest: End, server: End, upward: Callable[[bytes], object], downward: Callable[[bytes], object]
) -> None:
    """Hand each side's bytes to a function that writes to the other, until both have closed."""
    guest._peer, guest._forward = server, upward
    server._peer, server._forward = guest, downward
    guest._begin()
    server._begin()
    await guest.closed.wait()
    await server.closed.wait()
