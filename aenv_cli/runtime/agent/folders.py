"""The channel on which a guest asks for the files of its shared folders. guest/folders.c is its other end."""

import asyncio
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from aenv_cli.runtime.agent import wire
from aenv_cli.runtime.agent.channel import deadline
from aenv_cli.runtime.agent.errors import AgentTooOld, file_error, nonsense
from aenv_cli.runtime.agent.link import Link
from aenv_cli.runtime.agent.wire import Frame, Op, Reader, Type, pack

# Each request takes one of the slots until it is answered. Slots bound the memory, in place of credit.
SLOTS = 8
MAX_WRITE = 128 << 10
MAX_READ = 1 << 20
# In a frame's detail, beside the slot: the message goes on in the next frame.
_MORE = 0x8000
_MAX_REQUEST = MAX_WRITE + (16 << 10)
_ACTION = "mount the shared folders"


class FolderMount(NamedTuple):
    # A guest keeps a mount whose key is on the new list, and unmounts the others.
    key: int
    target: str
    is_file: bool
    read_only: bool

    def encode(self) -> bytes:
        return struct.pack("<Q", self.key) + pack(self.target, self.is_file, self.read_only)


class FolderChannel:
    """`on_request` gets each request with its slot, also one that an earlier session left unanswered."""

    def __init__(self, link: Link, on_request: Callable[["FolderChannel", int, bytes], None]) -> None:
        if not link.supports(Op.FOLDERS):
            raise AgentTooOld("share a folder")
        self._link = link
        self._on_request = on_request
        self._id = link.register(self, Op.FOLDERS)
        self._changed = asyncio.Event()
        self._outcome: bytes | None = None
        self._partial = bytearray()
        self._busy: set[int] = set()
        self._asked = self._confirmed = 0

    async def mount(self, mounts: Sequence[FolderMount]) -> None:
        """Parents come first. Requests arrive meanwhile, since a mount point may lie in a folder."""
        self._link.send(Type.OPEN, self._id, b"".join(one.encode() for one in mounts), Op.FOLDERS)
        async with deadline(_ACTION):
            await self._until(lambda: self._outcome is not None)
        outcome = Reader(self._outcome or b"")
        if number := outcome.u32() & 0xFFF:
            target = mounts[outcome.u32() % len(mounts)].target
            raise file_error(f"mount a shared folder at {target!r}", number)

    async def answer(self, slot: int, message: bytes) -> None:
        await self._link.room()
        self._busy.discard(slot)
        # A guest takes this mark for a new connection's hello, so no frame may hold all of it.
        start = 0
        while (mark := message.find(wire.HELLO_END, start)) >= 0:
            self._link.send(Type.DATA, self._id, message[start : mark + 1], slot | _MORE)
            start = mark + 1
        self._link.send(Type.DATA, self._id, message[start:], slot)

    async def confirm(self) -> None:
        """Return once the guest has all answers so far. A ping would wait behind a command's start."""
        self._asked = asked = self._asked + 1
        self._link.send(Type.EOF, self._id, pack(asked))
        await self._until(lambda: self._confirmed >= asked)

    async def wait_closed(self) -> None:
        while not self._link.closed:
            self._changed.clear()
            await self._changed.wait()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._link.check()
            self._changed.clear()
            await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()

    def receive(self, frame: Frame) -> None:
        if frame.type == Type.DATA:
            self._take_part(frame.detail & ~_MORE, frame.payload, is_last=not frame.detail & _MORE)
            return
        if frame.type == Type.STARTED:
            self._outcome = frame.payload
        elif frame.type == Type.EOF:
            self._confirmed = Reader(frame.payload).u32()
        else:
            raise nonsense("a frame that shared folders do not use")
        self.wake()

    def _take_part(self, slot: int, part: bytes, *, is_last: bool) -> None:
        self._partial += part
        if slot >= SLOTS or slot in self._busy or len(self._partial) > _MAX_REQUEST:
            raise nonsense("a request that it had no slot for")
        if is_last:
            self._busy.add(slot)
            request, self._partial = bytes(self._partial), bytearray()
            self._on_request(self, slot, request)
