"""Saving a sandbox's state, to pause it or to keep a snapshot."""

from collections.abc import Callable, Mapping
from datetime import datetime
from weakref import WeakSet

from aenv_cli.runtime.machine.capture import Capture, capture
from aenv_cli.runtime.machine.instance import Ending, Instance
from aenv_cli.runtime.machine.moment import Moment
from aenv_cli.runtime.machine.running import RunningMachines
from aenv_cli.runtime.records import Sandbox, Snapshot, SnapshotKind, now
from aenv_cli.runtime.sandbox.errors import not_running
from aenv_cli.runtime.sandbox.inheritance import with_options
from aenv_cli.runtime.sandbox.main_process import MainProcesses
from aenv_cli.runtime.sandbox.records import SandboxRecords
from aenv_cli.runtime.sandbox.supervisor import Supervisor
from aenv_cli.runtime.snapshot.service import Snapshots, derive
from aenv_cli.runtime.tasks import step, uninterruptible

_MEMORY_DROPPED = "it was paused without its memory"


class Saver:
    """A method that takes a record, and not an ID, needs its caller to hold that sandbox's lock."""

    def __init__(
        self,
        records: SandboxRecords,
        snapshots: Snapshots,
        running: RunningMachines,
        supervisor: Supervisor,
        main_processes: MainProcesses,
    ) -> None:
        self._records = records
        self._snapshots = snapshots
        self._running = running
        self._supervisor = supervisor
        self._main_processes = main_processes
        # The machines in which no main process has run.
        self.unused_machines: WeakSet[Instance] = WeakSet()

    async def pause(
        self, sandbox: Sandbox, event: str, *, memory: bool, sync: bool = False, moment: Moment | None = None
    ) -> None:
        """Pause a live sandbox. Without `memory` only the disk is kept."""
        if sandbox.state == "running":
            await self._pause_machine(sandbox, event, memory=memory, sync=sync, moment=moment)
        else:
            self.pause_idle(sandbox, event, memory=memory)

    def pause_idle(self, sandbox: Sandbox, event: str, *, memory: bool) -> None:
        snapshot = self._snapshots.get(sandbox.snapshot_id)
        if not memory:
            sandbox, snapshot = sandbox.with_main_killed(_MEMORY_DROPPED), self._snapshots.add_cold(snapshot)
        self._records.commit(sandbox.but(idle=False, end_at=now(), snapshot_id=snapshot.id), event)

    @uninterruptible
    async def make_idle(self, sandbox_id: str, event: str, *, only_if: Callable[[], bool]) -> None:
        """Pause a sandbox without its callers noticing."""
        # Its resume may be waiting for the room that we are making.
        if self._supervisor.is_changing(sandbox_id):
            return
        async with self._supervisor.locked(sandbox_id) as sandbox:
            if sandbox.state == "running" and only_if():
                idle = sandbox.but(idle=not sandbox.is_stopped)
                # Flushed, in case it is later asked to keep its disk alone.
                await self._pause_machine(idle, event, memory=True, sync=True)

    async def end_machine(self, sandbox: Sandbox) -> Sandbox:
        """Save a stopped sandbox. One that has never run keeps its memory, so its start is a restore."""
        if sandbox.is_stopped and sandbox.machine:
            # In a machine of the last node's, a start may have been cut short with its process running.
            is_fresh = sandbox.status == "created" and self._running.get(sandbox.id) in self.unused_machines
            await self.pause(sandbox, "stopped", memory=is_fresh, sync=True)
        return self._records.find(sandbox.id)

    async def _pause_machine(
        self, sandbox: Sandbox, event: str, *, memory: bool, sync: bool, moment: Moment | None = None
    ) -> None:
        # What a main process has left running ends with it.
        if not memory or sandbox.status == "exited":
            sandbox, memory, sync = sandbox.with_main_killed(_MEMORY_DROPPED), False, True

        def commit(saved: Capture) -> None:
            snapshot = self._with_main(sandbox, _snapshot_of(sandbox, saved, "internal"))
            paused = sandbox.but(state="paused", machine=None, snapshot_id=snapshot.id)
            self._records.commit(paused if sandbox.idle else paused.but(end_at=now()), event, snapshot)

        with step(f"pause sandbox {sandbox.id}"):
            await capture(
                self._running[sandbox.id], commit, sync=sync, memory=memory, go_on=False, moment=moment
            )
            await self._supervisor.retire(sandbox.id, Ending.STOPPED if sandbox.is_stopped else Ending.PAUSED)

    async def snapshot(
        self,
        sandbox: Sandbox,
        kind: SnapshotKind,
        names: tuple[str, ...] = (),
        *,
        sync: bool,
        memory: bool = True,
        labels: Mapping[str, str] | None = None,
        expires_at: datetime | None = None,
        as_parent: bool = True,
        moment: Moment | None = None,
    ) -> Snapshot:
        """Capture a running sandbox, or copy what one that does not run has saved last.

        A snapshot that users see gets the sandbox's labels, and then `labels`.
        """
        marks = {"labels": {**sandbox.options.metadata, **(labels or {})}, "expires_at": expires_at}

        def snapshot_of(saved: Capture) -> Snapshot:
            if kind != "internal":
                saved = Capture(saved.manifest.model_copy(update=marks), saved.size)
            snapshot = _snapshot_of(sandbox, saved, kind, names)
            goes_on = snapshot.manifest.frozen and not sandbox.is_stopped
            return self._with_main(sandbox, snapshot) if goes_on else snapshot

        if sandbox.state != "running":
            last = self._snapshots.get(sandbox.newest_disk_id)
            manifest = last.manifest if memory else last.manifest.model_copy(update={"frozen": None})
            snapshot = snapshot_of(Capture(derive(manifest), last.size))
            self._commit(sandbox, snapshot, as_parent)
            return snapshot

        def commit(saved: Capture) -> None:
            snapshot = snapshot_of(saved)
            self._commit(sandbox.but(snapshot_id=snapshot.id) if memory else sandbox, snapshot, as_parent)

        with step(f"snapshot sandbox {sandbox.id}"):
            manifest = await capture(
                self._running[sandbox.id], commit, sync=sync, memory=memory, moment=moment
            )
        return self._snapshots.get(manifest.id)

    async def save_step(self, sandbox_id: str, name: str) -> None:
        """Snapshot a sandbox that records. Its parent stays, so that a diff shows more than the last step."""
        async with self._supervisor.locked(sandbox_id) as sandbox:
            if sandbox.state == "crashed":
                raise not_running(sandbox)
            await self.snapshot(sandbox, "snapshot", (name,), sync=False, as_parent=False)

    def _with_main(self, sandbox: Sandbox, snapshot: Snapshot) -> Snapshot:
        return snapshot.model_copy(
            update={"manifest": self._main_processes.saved(sandbox, snapshot.manifest)}
        )

    def _commit(self, sandbox: Sandbox, snapshot: Snapshot, as_parent: bool) -> None:
        if snapshot.kind == "internal" or not as_parent:
            self._records.commit(sandbox, "", snapshot)
        else:
            self._records.commit(sandbox.but(parent_id=snapshot.id), f"saved as {snapshot.label}", snapshot)


def _snapshot_of(
    sandbox: Sandbox, saved: Capture, kind: SnapshotKind, names: tuple[str, ...] = ()
) -> Snapshot:
    manifest = saved.manifest.model_copy(update={"parent": sandbox.parent_id})
    if kind != "internal":  # The sandbox's own record has them for its resumes and forks.
        manifest = with_options(manifest, sandbox.options.without_networks())
    return Snapshot(
        manifest=manifest,
        kind=kind,
        project=sandbox.project,
        names=names,
        sandbox_id=sandbox.id,
        size=saved.size,
    )
