"""Opens a connection to the agent, and finds the start of its stream."""

import asyncio
import os
import socket
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from aenv_cli.errors import Incompatible
from aenv_cli.runtime.agent import wire
from aenv_cli.runtime.agent.errors import nonsense, unresponsive
from aenv_cli.runtime.agent.models import Identity

# Gives a connected, non-blocking socket. OSError means "not yet"; an AenvError, that the VM is gone.
Dial = Callable[[], Awaitable[socket.socket]]

# A restored guest may first deliver what it had queued for an earlier connection.
MAX_STALE_BYTES = 16 << 20
# A connection may die without a sign, so a silent one is replaced, with twice the patience each time.
_FIRST_PATIENCE, _LAST_PATIENCE = 1.0, 16.0
_FIRST_PAUSE, _LAST_PAUSE = 0.001, 0.05
_REFUSALS = {1: "no longer knows this session", 2: "cannot set the guest's clock, entropy or hostname"}


class Hello(NamedTuple):
    session: int
    resume: bool
    received: int
    identity: Identity | None = None
    has_folders: bool = False

    def encode(self, nonce: bytes) -> bytes:
        flags = wire.HELLO_RESUME * self.resume | wire.HELLO_IDENTITY * (self.identity is not None)
        flags |= wire.HELLO_FOLDERS * self.has_folders
        fields = (nonce, self.session, wire.VERSION, flags | wire.HELLO_OPERATIONS, self.received)
        identity = self.identity.encode() if self.identity else b""
        return wire.HELLO.pack(wire.HELLO_START, *fields, identity, wire.HELLO_END)


class Welcome(NamedTuple):
    connection: socket.socket
    # The agent has every operation up to this one.
    last_op: int
    # How many bytes of the session the guest has.
    received: int
    # What arrived behind the welcome.
    rest: bytearray
    seconds_waited: float


async def shake_hands(dial: Dial, hello: Hello, timeout: float) -> Welcome:
    patience, pause, cause = _FIRST_PATIENCE, _FIRST_PAUSE, ""
    try:
        async with asyncio.timeout(timeout):
            while True:
                try:
                    async with asyncio.timeout(patience):
                        return await _attempt(dial, hello)
                except TimeoutError:
                    patience, cause = min(2 * patience, _LAST_PATIENCE), ""
                except OSError as error:
                    cause = f": {error.strerror or error}"
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LAST_PAUSE)
    except TimeoutError:
        raise unresponsive(f"did not answer within {timeout:g} s{cause}") from None


async def _attempt(dial: Dial, hello: Hello) -> Welcome:
    connection = await dial()
    try:
        nonce, sent_at = os.urandom(16), time.monotonic()
        await asyncio.get_running_loop().sock_sendall(connection, hello.encode(nonce))
        answer = await _read_behind(connection, nonce)
        version, status, last_op, received = wire.WELCOME.unpack_from(answer)
        if version != wire.VERSION:
            raise Incompatible(
                f"the sandbox's agent speaks protocol {version}, and this aenv speaks {wire.VERSION}",
                hint="upgrade aenv, or boot the snapshot's disk with `aenv start --cold`",
            )
        if status:
            raise unresponsive(_REFUSALS.get(status, "refused the connection"))
    except BaseException:
        connection.close()
        raise
    rest, waited = answer[wire.WELCOME.size :], time.monotonic() - sent_at
    return Welcome(connection, last_op or wire.LAST_BASIC_OP, received, rest, waited)


async def _read_behind(connection: socket.socket, nonce: bytes) -> bytearray:
    """Skip to the nonce, which no older byte can hold, and return at least a welcome's worth after it."""
    buffer, total, size = bytearray(), 0, len(nonce) + wire.WELCOME.size
    while total <= MAX_STALE_BYTES:
        data = await asyncio.get_running_loop().sock_recv(connection, wire.MAX_DATA)
        if not data:
            raise ConnectionResetError("the connection closed")
        total += len(data)
        buffer += data
        start = buffer.find(nonce)
        if 0 <= start <= len(buffer) - size:
            return buffer[start + len(nonce) :]
        del buffer[:-size]
    raise nonsense(f"{MAX_STALE_BYTES >> 20} MiB without a greeting")
