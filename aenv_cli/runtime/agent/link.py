"""One session with the agent: frames in order, each exactly once, over any number of connections."""

import asyncio
import secrets
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from aenv_cli.errors import AenvError, Busy, GuestUnresponsive
from aenv_cli.runtime.agent import wire
from aenv_cli.runtime.agent.errors import nonsense, unresponsive
from aenv_cli.runtime.agent.handshake import Dial, Hello, Welcome, shake_hands
from aenv_cli.runtime.agent.models import Identity
from aenv_cli.runtime.agent.wire import Frame, Op, Type

# For each of three uses, so that no crowd at a port keeps a command out, and neither keeps a snapshot out.
MAX_CHANNELS = 1024
_USES = {Op.DIAL: "connections to its ports"} | dict.fromkeys(
    (Op.PING, Op.SYNC, Op.REFRESH, Op.DROP_CACHES), "calls of the node"
)
_OTHER_USE = "commands, transfers and watches"
RECONNECT_SECONDS = 60
# Senders of data wait at the first mark. Only a guest that never acknowledges can reach the second.
# The first lets one of a shared folder's largest answers travel while the guest works on the one before.
_ROOM = 2 << 20
_MAX_UNACKNOWLEDGED = 16 << 20
_READ_SIZE = 256 << 10
# Keeps a guest that hangs up after every greeting from spinning the node.
_SECONDS_BETWEEN_REPAIRS = 0.05


class Receiver(Protocol):
    def receive(self, frame: Frame) -> None: ...

    def wake(self) -> None:
        """Learn that the link has failed."""


class Link:
    def __init__(self, dial: Dial) -> None:
        self._dial = dial
        self._loop = asyncio.get_running_loop()
        self._session = secrets.randbits(64) | 1
        self._connection: socket.socket | None = None
        self._repair: asyncio.Task[None] | None = None
        self._next_repair = 0.0
        self._changed = asyncio.Event()
        self._failure: AenvError | None = None
        self._receivers: dict[int, Receiver] = {}
        self._uses: dict[int, str] = {}
        self._open: Counter[str] = Counter()
        self._last_channel = 0
        self._last_op = 0
        self._held = False

        self._incoming = bytearray()
        self._received = self._reported = 0
        # All that the guest has not acknowledged; the first `_written` bytes are on their way.
        self._outgoing = bytearray()
        self._acknowledged = self._written = 0
        self._flush_scheduled = self._awaiting_writable = False

    @property
    def closed(self) -> bool:
        return self._failure is not None

    @property
    def unacknowledged(self) -> bool:
        """Whether the guest may lack something that was sent."""
        return bool(self._outgoing)

    def hold(self, held: bool) -> None:
        self._held = held
        self._changed.set()

    async def wait_while_held(self) -> None:
        if self._held:
            await self._until(lambda: not self._held)

    def supports(self, op: Op) -> bool:
        return op <= self._last_op

    def check(self) -> None:
        if self._failure:
            # A new one each time: raising one instance again and again would grow its traceback.
            raise GuestUnresponsive(self._failure.message, hint=self._failure.hint)

    async def connect(self, timeout: float, identity: Identity | None, has_folders: bool = False) -> float:
        """Start the session, and return how long the identity may have lain unread."""
        hello = Hello(self._session, False, 0, identity, has_folders)
        welcome = await shake_hands(self._dial, hello, timeout)
        self._adopt(welcome)
        self.check()
        return welcome.seconds_waited

    async def reconnect(self) -> None:
        self.check()
        self._start_repair(delay=0)
        await self._until(lambda: self._connection is not None)

    def close(self) -> None:
        # With the farewell the guest drops its channels at once, and does not wait for our return.
        self.send(Type.BYE)
        if self._connection:
            with suppress(OSError):
                self._connection.send(self._outgoing[self._written :], socket.MSG_NOSIGNAL)
        self._fail(unresponsive("is no longer connected"))

    async def room(self, *, ahead_of_data: bool = False) -> None:
        mark = 2 * _ROOM if ahead_of_data else _ROOM
        await self._until(lambda: len(self._outgoing) < mark)

    def register(self, receiver: Receiver, op: Op) -> int:
        use = _USES.get(op, _OTHER_USE)
        if self._open[use] >= MAX_CHANNELS:
            raise Busy(
                f"the sandbox has {MAX_CHANNELS} {use} open, the limit", hint="try again when some have ended"
            )
        self._open[use] += 1
        while True:
            self._last_channel = self._last_channel % wire.POSITION_MASK + 1
            if self._receivers.setdefault(self._last_channel, receiver) is receiver:
                self._uses[self._last_channel] = use
                return self._last_channel

    def unregister(self, channel: int) -> None:
        self._receivers.pop(channel, None)
        if use := self._uses.pop(channel, None):
            self._open[use] -= 1

    def send(self, kind: Type, channel: int = 0, payload: bytes = b"", detail: int = 0) -> None:
        if self._failure:
            return
        self._outgoing += wire.encode_frame(
            Frame(channel, self._received & wire.POSITION_MASK, kind, detail, payload)
        )
        self._reported = self._received
        if len(self._outgoing) > _MAX_UNACKNOWLEDGED:
            self._fail(unresponsive("has stopped reading"))
        elif not self._flush_scheduled and not self._awaiting_writable:
            # Frames of one turn of the loop go together, and cost the guest one interrupt.
            self._flush_scheduled = True
            self._loop.call_soon(self._flush)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not self._failure and not condition():
            self._changed.clear()
            await self._changed.wait()
        self.check()

    def _flush(self) -> None:
        self._flush_scheduled = False
        if not self._connection:
            return
        try:
            with memoryview(self._outgoing)[self._written :] as unwritten:
                self._written += self._connection.send(unwritten, socket.MSG_NOSIGNAL) if unwritten else 0
        except BlockingIOError:
            pass
        except OSError:
            self._broke()
            return
        blocked = self._written < len(self._outgoing)
        if blocked and not self._awaiting_writable:
            self._loop.add_writer(self._connection.fileno(), self._flush)
        elif self._awaiting_writable and not blocked:
            self._loop.remove_writer(self._connection.fileno())
        self._awaiting_writable = blocked

    def _read(self, connection: socket.socket) -> None:
        try:
            data = connection.recv(_READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._incoming += data
            self._take_frames()
        else:
            self._broke()

    def _take_frames(self) -> None:
        try:
            while frame := wire.take_frame(self._incoming):
                self._received += len(frame.payload) + wire.FRAME_OVERHEAD
                self._acknowledge(frame.received)
                # A frame for no channel is normal: it has crossed our CLOSE.
                if receiver := self._receivers.get(frame.channel):
                    receiver.receive(frame)
        except GuestUnresponsive as error:
            self._fail(error)
        if self._received - self._reported >= wire.ACK_EVERY:
            self.send(Type.ACK)

    def _acknowledge(self, position: int) -> bool:
        """Drop what the guest has. False for an old position, which a resent frame carries."""
        size = (position - self._acknowledged) & wire.POSITION_MASK
        if size > self._written:
            return False
        if size:
            del self._outgoing[:size]
            self._acknowledged += size
            self._written -= size
            self._changed.set()
        return True

    def _adopt(self, welcome: Welcome) -> None:
        self._connection, self._last_op = welcome.connection, welcome.last_op
        # The guest's agent is woken each time that a full buffer is refilled. The host may grant less.
        welcome.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _ROOM)
        self._loop.add_reader(welcome.connection.fileno(), self._read, welcome.connection)
        if not self._acknowledge(welcome.received):
            self._fail(nonsense("a position that is not in this session's stream"))
            return
        self._written = 0
        self._incoming = welcome.rest
        self._changed.set()
        self._take_frames()
        self._flush()

    def _hang_up(self) -> None:
        if self._repair:
            self._repair.cancel()
        if self._connection:
            self._loop.remove_reader(self._connection.fileno())
            self._loop.remove_writer(self._connection.fileno())
            self._connection.close()
        self._connection = self._repair = None
        self._awaiting_writable = False

    def _broke(self) -> None:
        delay = max(0.0, self._next_repair - self._loop.time())
        self._next_repair = self._loop.time() + delay + _SECONDS_BETWEEN_REPAIRS
        self._start_repair(delay)

    def _start_repair(self, delay: float) -> None:
        self._hang_up()
        self._repair = self._loop.create_task(self._resume(delay))

    async def _resume(self, delay: float) -> None:
        await asyncio.sleep(delay)
        hello = Hello(self._session, True, self._received & wire.POSITION_MASK)
        try:
            welcome = await shake_hands(self._dial, hello, RECONNECT_SECONDS)
        except Exception as error:  # Whatever it is, those who wait must hear of it.
            self._fail(error if isinstance(error, AenvError) else unresponsive(f"is out of reach: {error!r}"))
        else:
            self._repair = None
            self._adopt(welcome)

    def _fail(self, error: AenvError) -> None:
        if self._failure:
            return
        self._failure = error
        self._hang_up()
        self._outgoing, self._incoming = bytearray(), bytearray()
        self._changed.set()
        for receiver in self._receivers.values():
            receiver.wake()
        self._receivers.clear()
