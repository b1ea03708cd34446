"""Changes below a folder of the guest, from inotify."""

from collections import deque
from contextlib import suppress
from typing import Literal, NamedTuple, Self

from aenv_cli.errors import LimitExceeded
from aenv_cli.runtime.agent.channel import Channel, deadline
from aenv_cli.runtime.agent.errors import InputClosed, nonsense

EventKind = Literal["create", "write", "remove", "rename", "chmod"]

MAX_POLLED_EVENTS = 100_000
_MASK_SIZE = 4
_MAX_RECORD = _MASK_SIZE + 4096
_IS_FOLDER = 0x4000_0000
# A move is a `rename` of the old name and a `create` of the new.
_KINDS: dict[int, EventKind] = {
    0x002: "write",
    0x004: "chmod",
    0x040: "rename",
    0x080: "create",
    0x100: "create",
    0x200: "remove",
    0x400: "remove",
    0x800: "rename",
}


class FileEvent(NamedTuple):
    kind: EventKind
    # Relative to the watched folder; empty for that folder itself.
    name: str
    is_dir: bool


class Watch:
    """Iterate over it to wait for events, or `poll` it, from one task at a time.

    It ends when the folder is removed. Once the guest's queue of 16,384 events overflows, it raises a
    GuestFileError with EOVERFLOW.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._partial = b""
        self._events: deque[FileEvent] = deque()
        # The guest sends a mark when the watch stands, and one for each byte that it gets.
        self._marks_due = 1

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileEvent:
        while not self._events:
            if not await self._receive():
                raise StopAsyncIteration
        return self._events.popleft()

    async def poll(self) -> list[FileEvent]:
        """Return the events not yet seen, up to the last one that happened before this call."""
        async with deadline(self._channel.request.action):
            with suppress(InputClosed):  # The watch has ended; its last events and its error follow.
                await self._channel.write(b"\0")
            self._marks_due += 1
            await self.catch_up()
        events = list(self._events)
        self._events.clear()
        return events

    async def catch_up(self) -> None:
        while self._marks_due > 0 and await self._receive():
            if len(self._events) > MAX_POLLED_EVENTS:
                self.close()
                raise LimitExceeded(
                    f"cannot {self._channel.request.action}: over {MAX_POLLED_EVENTS} events are waiting",
                    hint="poll more often, or watch less",
                )

    def close(self) -> None:
        self._channel.close()

    async def _receive(self) -> bool:
        received = await self._channel.read_bytes()
        data, start = self._partial + received, 0
        while (end := data.find(0, start + _MASK_SIZE)) >= 0:
            mask = int.from_bytes(data[start : start + _MASK_SIZE], "little")
            if not mask:
                self._marks_due -= 1
            elif kind := _KINDS.get(mask & ~_IS_FOLDER):
                name = data[start + _MASK_SIZE : end].decode(errors="surrogateescape")
                self._events.append(FileEvent(kind, name, bool(mask & _IS_FOLDER)))
            start = end + 1
        self._partial = data[start:]
        if len(self._partial) > _MAX_RECORD:
            self.close()
            raise nonsense("a file name without an end")
        return bool(received)
