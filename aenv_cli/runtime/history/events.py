"""The node's events. All readers share one backlog, so a slow one costs no memory."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

from aenv_cli.observers import Observers
from aenv_cli.runtime.projects import sees
from aenv_cli.runtime.records import Sandbox, now

BACKLOG = 2048


@dataclass(frozen=True, slots=True)
class NodeEvent:
    kind: str
    time: datetime
    # The record as it was then. A `gap`, which stands for events that the reader has missed, has none.
    sandbox: Sandbox | None = None
    cause: str = ""
    attributes: Mapping[str, str] = field(default_factory=dict)

    @property
    def sandbox_id(self) -> str:
        return self.sandbox.id if self.sandbox else ""

    @property
    def name(self) -> str:
        return self.sandbox.options.name if self.sandbox else ""

    @property
    def labels(self) -> Mapping[str, str]:
        return self.sandbox.options.metadata if self.sandbox else {}


class Events:
    def __init__(self, backlog: int = BACKLOG) -> None:
        self._backlog: deque[NodeEvent] = deque(maxlen=backlog)
        self._published = 0
        # Every event after this time is in the backlog.
        self._complete_since = now()
        self._news = asyncio.Event()
        self.on_event = Observers[[NodeEvent]]()

    def publish(self, kind: str, sandbox: Sandbox, *, cause: str = "", **attributes: str) -> None:
        if len(self._backlog) == self._backlog.maxlen:
            self._complete_since = self._backlog[0].time
        event = NodeEvent(kind, now(), sandbox, cause, attributes)
        self._backlog.append(event)
        self._published += 1
        self._news.set()
        self.on_event.notify(event)

    def read(
        self, since: datetime | None = None, until: datetime | None = None
    ) -> AsyncGenerator[NodeEvent, None]:
        """Without `since`, yield what is published after this call. Without `until`, never end."""
        if since is None:
            return self._read(self._published, until)
        position = self._published - sum(event.time >= since for event in self._backlog)
        return self._read(position, until, has_missed=since <= self._complete_since)

    async def _read(
        self, position: int, until: datetime | None, *, has_missed: bool = False
    ) -> AsyncGenerator[NodeEvent, None]:
        while True:
            oldest = self._published - len(self._backlog)
            if has_missed or position < oldest:
                position, has_missed = max(position, oldest), False
                yield NodeEvent("gap", self._complete_since)
            elif position < self._published:
                event = self._backlog[position - oldest]
                if until and event.time > until:
                    return
                position += 1
                if event.sandbox and sees(event.sandbox.project):
                    yield event
            elif until and until <= now():
                return
            else:
                self._news.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout((until - now()).total_seconds() if until else None):
                        await self._news.wait()
