"""What becomes of a sandbox whose main process does not run: its machine ends, or it is removed."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from aenv_cli.errors import AenvError, NotFound
from aenv_cli.runtime.machine.running import RunningMachines
from aenv_cli.runtime.records import Sandbox
from aenv_cli.runtime.sandbox.activity import Activity
from aenv_cli.runtime.sandbox.records import SandboxRecords
from aenv_cli.runtime.sandbox.removal import Remover
from aenv_cli.runtime.sandbox.saving import Saver
from aenv_cli.runtime.sandbox.supervisor import Supervisor
from aenv_cli.runtime.tasks import in_background, uninterruptible

log = logging.getLogger(__name__)

# How long a machine that was started for access to the files waits for more of it, or for a start.
LINGER_SECONDS = 5
_RETRY_SECONDS = 30


class Stopper:
    """It acts on the records alone, so a later node finishes what a killed one has left."""

    def __init__(
        self,
        records: SandboxRecords,
        running: RunningMachines,
        supervisor: Supervisor,
        activity: Activity,
        saver: Saver,
        remover: Remover,
    ) -> None:
        self._records = records
        self._running = running
        self._supervisor = supervisor
        self._activity = activity
        self._saver = saver
        self._remover = remover
        self._spared: Counter[str] = Counter()
        self._tasks: dict[str, asyncio.Task[object]] = {}

    def start(self) -> None:
        self._records.on_change.add(self._follow)
        for sandbox in self._records.by_start():
            self._follow(sandbox.id, sandbox)

    async def close(self) -> None:
        self._records.on_change.remove(self._follow)
        for task in self._tasks.values():
            task.cancel()

    @contextmanager
    def sparing(self, sandbox_id: str) -> Iterator[None]:
        """Put off an automatic removal, as for a restart."""
        self._spared[sandbox_id] += 1
        try:
            yield
        finally:
            self._spared -= Counter([sandbox_id])
            self._follow(sandbox_id, self._records.get(sandbox_id))

    def _is_to_be_removed(self, sandbox: Sandbox) -> bool:
        main = sandbox.main
        has_ended = main and main.spec.auto_remove and main.runs and main.status != "running"
        return bool(has_ended) and sandbox.id not in self._spared

    def _follow(self, sandbox_id: str, sandbox: Sandbox | None) -> None:
        if task := self._tasks.pop(sandbox_id, None):
            task.cancel()
        if sandbox and (self._is_to_be_removed(sandbox) or (sandbox.is_stopped and sandbox.machine)):
            self._tasks[sandbox_id] = in_background(
                self._keep_trying(sandbox_id), f"stop sandbox {sandbox_id}"
            )

    async def _keep_trying(self, sandbox_id: str) -> None:
        """The change that it is to make cancels it."""
        while True:
            try:
                await self.settle(sandbox_id)
                await asyncio.sleep(LINGER_SECONDS)
            except AenvError as error:
                log.error("%s", error, extra={"sandbox": sandbox_id})
                await asyncio.sleep(_RETRY_SECONDS)

    @uninterruptible
    async def settle(self, sandbox_id: str) -> None:
        """If its main process has ended, return once its disk is saved or it is removed."""
        with suppress(NotFound):
            async with self._supervisor.locked(sandbox_id) as sandbox:
                is_lingering = self._activity.unused_for(sandbox_id) < LINGER_SECONDS
                if self._is_to_be_removed(sandbox):
                    await self._remover.remove(sandbox)
                elif not (is_lingering and self._running.get(sandbox_id) in self._saver.unused_machines):
                    await self._saver.end_machine(sandbox)

    @uninterruptible
    async def remove_if_stopped(self, sandbox_id: str) -> bool:
        """A start that is under way comes first, and saves the sandbox."""
        async with self._supervisor.locked(sandbox_id) as sandbox:
            if not sandbox.main or sandbox.main.status == "running":
                return False
            await self._remover.remove(sandbox)
            return True

    async def pause(self, sandbox: Sandbox) -> None:
        """The caller holds the lock."""
        await self._saver.pause(sandbox, "paused", memory=True)
