"""The host's memory, which every start must find room in. Idle sandboxes make way."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aenv_cli.config import Settings
from aenv_cli.errors import Busy
from aenv_cli.files import read_small
from aenv_cli.runtime.machine.running import RunningMachines
from aenv_cli.runtime.projects import unscoped
from aenv_cli.runtime.sandbox.activity import Activity
from aenv_cli.runtime.sandbox.idle import IdleWatch

# A new sandbox shares its template's pages, and holds about this much of its own.
MEMORY_AT_START = 64 << 20
_PAUSES_AT_ONCE = 8


def available_memory() -> int:
    return int(read_small("/proc/meminfo").partition(b"MemAvailable:")[2].split(None, 1)[0]) << 10


class MemoryBudget:
    def __init__(
        self, settings: Settings, running: RunningMachines, activity: Activity, idle: IdleWatch
    ) -> None:
        self._reserve = settings.memory_reserve_mb << 20
        self._running = running
        self._activity = activity
        self._idle = idle
        self._starting = 0
        self._start_ended = asyncio.Event()
        self._making_room = asyncio.Lock()

    def _is_short(self) -> bool:
        # The host does not show yet what the starts that are under way will take.
        return bool(self._reserve) and available_memory() - self._starting * MEMORY_AT_START < self._reserve

    @asynccontextmanager
    async def reserving(self) -> AsyncIterator[None]:
        """Hold the memory for one more machine while it starts."""
        if self._is_short():
            with unscoped():
                await self._make_room()
        self._starting += 1
        try:
            yield
        finally:
            self._starting -= 1
            self._start_ended.set()

    async def _make_room(self) -> None:
        async with self._making_room:
            while self._starting and self._is_short():  # They may take less than was held for them.
                self._start_ended.clear()
                await self._start_ended.wait()
            unused_for = self._activity.unused_for
            candidates = sorted(filter(unused_for, self._running), key=unused_for, reverse=True)
            while self._is_short():
                if not candidates:
                    raise Busy(
                        f"the host has less than {self._reserve >> 20} MiB of memory left, "
                        "and no sandbox is idle",
                        hint="pause or remove some, then try again; memory_reserve_mb sets the margin",
                        cause="host_out_of_memory",
                    )
                batch, candidates = candidates[:_PAUSES_AT_ONCE], candidates[_PAUSES_AT_ONCE:]
                event = "paused to free the host's memory"
                await asyncio.gather(*(self._idle.pause_if_idle(one, event) for one in batch))
