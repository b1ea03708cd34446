"""What the node does by itself when a sandbox's timeout passes, or a paused one's retention ends."""

from contextlib import suppress

from aenv_cli.errors import NotFound
from aenv_cli.runtime.coordinator import Coordinator
from aenv_cli.runtime.records import Sandbox, now
from aenv_cli.runtime.sandbox.deadlines import Deadlines, deadline_in
from aenv_cli.runtime.sandbox.records import SandboxRecords
from aenv_cli.runtime.sandbox.removal import Remover
from aenv_cli.runtime.sandbox.saving import Saver
from aenv_cli.runtime.sandbox.supervisor import Supervisor
from aenv_cli.runtime.tasks import in_background

_PAUSE_RETRY = 30


class Timeouts:
    def __init__(
        self,
        records: SandboxRecords,
        supervisor: Supervisor,
        saver: Saver,
        remover: Remover,
        coordinator: Coordinator,
    ) -> None:
        self._records = records
        self._supervisor = supervisor
        self._saver = saver
        self._remover = remover
        self._coordinator = coordinator
        self._deadlines = Deadlines(lambda id_: in_background(self._expire(id_), f"time sandbox {id_} out"))
        self.attending = self._deadlines.attending

    def start(self) -> None:
        self._records.on_change.add(self._follow)
        for sandbox in self._records.by_start():
            self._follow(sandbox.id, sandbox)

    async def close(self) -> None:
        self._records.on_change.remove(self._follow)
        self._deadlines.clear()

    def _follow(self, sandbox_id: str, sandbox: Sandbox | None) -> None:
        self._deadlines.plan(sandbox_id, sandbox.due_at if sandbox else None)

    async def _expire(self, sandbox_id: str) -> None:
        if not self._coordinator.may_time_out:
            self._deadlines.plan(sandbox_id, deadline_in(1))
            return
        with suppress(NotFound):
            async with self._supervisor.locked(sandbox_id) as sandbox:
                if sandbox.due_at is None or sandbox.due_at > now():
                    self._follow(sandbox_id, sandbox)
                elif not sandbox.is_live or sandbox.options.on_timeout == "kill":
                    await self._remover.remove(sandbox, "expired")
                else:
                    self._deadlines.plan(sandbox_id, deadline_in(_PAUSE_RETRY))
                    memory = sandbox.options.on_timeout == "pause"
                    await self._saver.pause(sandbox, "paused at its timeout", memory=memory)
