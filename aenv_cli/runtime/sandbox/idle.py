"""Pausing sandboxes that do nothing, without their callers noticing."""

import asyncio
import logging
import time
from contextlib import suppress

import psutil

from aenv_cli.errors import AenvError, NotFound
from aenv_cli.runtime.machine.guest import SERVICE_TAG
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.machine.running import RunningMachines
from aenv_cli.runtime.records import Sandbox
from aenv_cli.runtime.sandbox.activity import Activity
from aenv_cli.runtime.sandbox.members import Members
from aenv_cli.runtime.sandbox.records import SandboxRecords
from aenv_cli.runtime.sandbox.saving import Saver
from aenv_cli.runtime.tasks import in_background

log = logging.getLogger(__name__)

# A guest is quiet if its VMM used less of one core than this.
QUIET_SHARE = 0.05
_QUIET_WINDOW = 1.0
_ASK_TIMEOUT = 10
_ESTABLISHED = b"01"


def _cpu_seconds(instance: Instance) -> float:
    try:
        times = psutil.Process(instance.machine.process.pid).cpu_times()
    except psutil.NoSuchProcess:
        return 0.0
    return times.user + times.system


async def is_quiet(instance: Instance, seconds: float) -> bool:
    started, before = time.monotonic(), _cpu_seconds(instance)
    await asyncio.sleep(seconds)
    return _cpu_seconds(instance) - before < QUIET_SHARE * (time.monotonic() - started)


async def _has_work(instance: Instance) -> bool:
    """Whether a command runs, a process waits for the CPU, or a connection leads out of the guest."""
    try:
        async with asyncio.timeout(_ASK_TIMEOUT):
            agent = await instance.agent()
            if any(process.command.tag != SERVICE_TAG for process in await agent.processes()):
                return True
            # On a crowded host a busy guest gets little CPU time. The agent's own read counts as one.
            if (await agent.files.read("/proc/loadavg")).split()[3].partition(b"/")[0] != b"1":
                return True
            tables = [await agent.files.read("/proc/net/tcp")]
            with suppress(NotFound):  # A kernel may have no IPv6.
                tables.append(await agent.files.read("/proc/net/tcp6"))
            rows = [line.split() for table in tables for line in table.splitlines()[1:]]
            return any(row[3] == _ESTABLISHED and row[1][:-5] != row[2][:-5] for row in rows)
    except (AenvError, TimeoutError, IndexError):
        return True


class IdleWatch:
    def __init__(
        self,
        records: SandboxRecords,
        running: RunningMachines,
        activity: Activity,
        saver: Saver,
        members: Members,
    ) -> None:
        self._records = records
        self._running = running
        self._activity = activity
        self._saver = saver
        self._members = members
        self._watches: dict[str, asyncio.Task[object]] = {}

    def start(self) -> None:
        self._records.on_change.add(self._follow)
        for sandbox in self._records.by_start(["running"]):
            self._follow(sandbox.id, sandbox)

    async def close(self) -> None:
        self._records.on_change.remove(self._follow)
        for watch in self._watches.values():
            watch.cancel()

    def _follow(self, sandbox_id: str, sandbox: Sandbox | None) -> None:
        seconds = sandbox.options.idle_pause if sandbox and sandbox.state == "running" else 0
        if seconds and sandbox_id not in self._watches:
            self._watches[sandbox_id] = in_background(self._watch(sandbox_id, seconds), f"watch {sandbox_id}")
        elif not seconds and (watch := self._watches.pop(sandbox_id, None)):
            watch.cancel()

    async def _watch(self, sandbox_id: str, seconds: int) -> None:
        while True:
            await self.pause_if_idle(sandbox_id, "paused while idle", seconds)

    async def pause_if_idle(self, sandbox_id: str, event: str, seconds: float = _QUIET_WINDOW) -> None:
        """Watch a sandbox until nobody has used it for `seconds`, and pause it if it did nothing."""

        def is_unused() -> bool:
            # A peer's packet would not wake it.
            is_needed = self._members.has_live_peers(sandbox_id)
            return self._activity.unused_for(sandbox_id) >= seconds and not is_needed

        window = max(_QUIET_WINDOW, seconds - self._activity.unused_for(sandbox_id))
        instance = self._running.get(sandbox_id)
        if instance is None:
            await asyncio.sleep(window)
        elif await is_quiet(instance, window) and is_unused() and not await _has_work(instance):
            try:
                await self._saver.make_idle(sandbox_id, event, only_if=is_unused)
            except AenvError as error:
                log.warning("cannot pause idle sandbox %s: %s", sandbox_id, error)
