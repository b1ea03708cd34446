"""What a guest has looked up and connected to, on its way into the sandbox's record of egress."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

# Of different visits between two flushes. What passes it is only counted.
PENDING_LIMIT = 4096
_FLUSH_SECONDS = 1.0

Outcome = Literal["allowed", "refused", "failed", "unknown"]


class Visit(NamedTuple):
    # A gap stands for visits that are not known, and its detail says why.
    kind: Literal["lookup", "connection", "gap"]
    outcome: Outcome
    name: str = ""
    address: str = ""
    port: int = 0
    protocol: str = ""
    detail: str = ""


class Entry(NamedTuple):
    """Equal visits, with the times of the first and the last."""

    visit: Visit
    first: float
    last: float
    times: int


def gap(why: str) -> Visit:
    return Visit("gap", "unknown", detail=why)


OVER_LIMIT = gap("the record is full")


class Journal:
    def __init__(self) -> None:
        self._pending: dict[Visit, Entry] = {}
        self._sink: Callable[[list[Entry]], None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def add(self, visit: Visit) -> None:
        now = time.time()
        self.merge([Entry(visit, now, now, 1)])

    def merge(self, entries: Iterable[Entry]) -> None:
        for visit, first, last, times in entries:
            if visit not in self._pending and len(self._pending) >= PENDING_LIMIT:
                visit = OVER_LIMIT
            old = self._pending.get(visit) or Entry(visit, first, last, 0)
            self._pending[visit] = Entry(visit, min(old.first, first), max(old.last, last), old.times + times)
        self._flush_soon()

    def take(self) -> list[Entry]:
        entries, self._pending = list(self._pending.values()), {}
        return entries

    def deliver_to(self, sink: Callable[[list[Entry]], None]) -> None:
        """A machine can run before it is a sandbox's. Its entries wait for this call."""
        self._sink = sink
        self._flush_soon()

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self._sink and self._pending:
            self._sink(self.take())

    def _flush_soon(self) -> None:
        if self._sink and self._pending and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self.flush)
