"""Starting a main process again after its end, as its restart policy asks."""

import asyncio

from aenv_cli.runtime.containers.starting import Starts
from aenv_cli.runtime.records import MainProcess, Sandbox
from aenv_cli.runtime.sandbox.records import SandboxRecords
from aenv_cli.runtime.tasks import in_background

_FIRST_DELAY, _LONGEST_DELAY = 0.1, 60
# A run of this many seconds has been a success, so the next one need not wait.
_STEADY_SECONDS = 10


def _delay(main: MainProcess) -> float:
    began, ended = main.started_at, main.finished_at
    if began and ended and (ended - began).total_seconds() >= _STEADY_SECONDS:
        return _FIRST_DELAY
    return min(_FIRST_DELAY * (1 << min(main.restarts, 10)), _LONGEST_DELAY)


class Restarter:
    """It acts on the records alone, so a later node makes the restarts that a killed one owed."""

    def __init__(self, records: SandboxRecords, starts: Starts) -> None:
        self._records = records
        self._starts = starts
        self._timers: dict[str, asyncio.TimerHandle] = {}

    def start(self) -> None:
        self._records.on_change.add(self._follow)
        for sandbox in self._records.by_start():
            self._follow(sandbox.id, sandbox)

    async def close(self) -> None:
        self._records.on_change.remove(self._follow)
        for timer in self._timers.values():
            timer.cancel()

    def _follow(self, sandbox_id: str, sandbox: Sandbox | None) -> None:
        if timer := self._timers.pop(sandbox_id, None):
            timer.cancel()
        if sandbox and sandbox.main and sandbox.main.awaits_restart:
            self._timers[sandbox_id] = asyncio.get_running_loop().call_later(
                _delay(sandbox.main),
                lambda: in_background(self._starts.restart_if_due(sandbox_id), f"restart {sandbox_id}"),
            )
