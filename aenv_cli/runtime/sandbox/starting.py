"""Putting a machine under a sandbox: at its start, its resume, its rollback, and for each child of a fork."""

import asyncio
from contextlib import nullcontext

from aenv_cli.errors import NodeStopping
from aenv_cli.runtime.coordinator import Coordinator
from aenv_cli.runtime.egress import Egress
from aenv_cli.runtime.machine.instance import Ending
from aenv_cli.runtime.machine.launcher import Launcher
from aenv_cli.runtime.machine.running import RunningMachines
from aenv_cli.runtime.records import Sandbox, Snapshot, now
from aenv_cli.runtime.sandbox.deadlines import deadline_in
from aenv_cli.runtime.sandbox.main_process import MainProcesses
from aenv_cli.runtime.sandbox.members import Members
from aenv_cli.runtime.sandbox.memory import MemoryBudget
from aenv_cli.runtime.sandbox.mounts import VolumeMounts
from aenv_cli.runtime.sandbox.records import SandboxRecords
from aenv_cli.runtime.sandbox.supervisor import Supervisor
from aenv_cli.runtime.snapshot.service import Snapshots
from aenv_cli.runtime.tasks import Tally, step
from aenv_cli.runtime.tenancy import RunningQuota

_STARTS_POLL = 0.05
_UNSYNCED = "this disk was saved without a flush, so it lacks writes that only the guest's memory held"


class Starter:
    def __init__(
        self,
        records: SandboxRecords,
        snapshots: Snapshots,
        running: RunningMachines,
        supervisor: Supervisor,
        launcher: Launcher,
        memory: MemoryBudget,
        quota: RunningQuota,
        coordinator: Coordinator,
        main_processes: MainProcesses,
        members: Members,
        volumes: VolumeMounts,
        egress: Egress,
    ) -> None:
        self._records = records
        self._snapshots = snapshots
        self._running = running
        self._supervisor = supervisor
        self._launcher = launcher
        self._memory = memory
        self._quota = quota
        self._coordinator = coordinator
        self._main_processes = main_processes
        self._members = members
        self.volumes = volumes
        self.egress = egress
        self.starts = Tally()
        self._closed = False

    async def run(
        self,
        sandbox: Sandbox,
        snapshot: Snapshot,
        event: str,
        label: str,
        timeout: int | None = None,
        *,
        main: bool = True,
        in_crowd: bool = False,
        rolls_back: bool = False,
    ) -> Sandbox:
        """A machine that the sandbox had goes only once the new one answers.

        Without `timeout` a live sandbox keeps its deadline, and another gets the timeout of its options.
        Its main process starts, unless the snapshot has a running one or `main` is False.
        `in_crowd` tells that others start from the same snapshot just now.
        With `rolls_back`, its volumes go back to what the snapshot has of them.
        """
        if self._closed:
            raise NodeStopping("the node is stopping", hint="try again in a moment")
        with self.starts.counting(), self._snapshots.pinning(snapshot.id):
            memory = nullcontext() if sandbox.id in self._running else self._memory.reserving()
            member = (
                self._members.starting(sandbox, await self._supervisor.services())
                if main and sandbox.options.networks
                else nullcontext()
            )
            with step(f"start a machine for sandbox {sandbox.id}"), member:
                volumes = self.volumes.attached(sandbox, snapshot, rolls_back=rolls_back)
                async with (
                    self._quota.admit(sandbox, snapshot.manifest.memory_mb),
                    self._coordinator.admit(sandbox, snapshot),
                    volumes as (sandbox, snapshot),
                    memory,
                ):
                    return await self._launch(sandbox, snapshot.id, event, label, timeout, main, in_crowd)

    async def _launch(
        self,
        sandbox: Sandbox,
        snapshot_id: str,
        event: str,
        label: str,
        timeout: int | None,
        main: bool,
        in_crowd: bool,
    ) -> Sandbox:
        host = await self._supervisor.services()
        sandbox = await self.egress.with_inherited_rules(sandbox)
        host.network.check(sandbox.options.egress_in_force)
        async with self.egress.supplying(host.network, sandbox.options.egress):
            # Read only now, because its layers may have been compacted while we waited.
            snapshot = self._snapshots.get(snapshot_id)
            instance = await self._launcher.launch(
                host, snapshot, sandbox, label, peering=self._members.peering(sandbox), in_crowd=in_crowd
            )
        manifest, former = snapshot.manifest, self._running.get(sandbox.id)
        try:
            await self.egress.make_trusted(instance, sandbox.options.egress)
            if main:
                self._members.check_agents(sandbox, instance)
            sandbox = await self._main_processes.launched(sandbox, instance, run=main)
            running = sandbox.but(
                state="running",
                snapshot_id=snapshot.id,
                machine=instance.record,
                cpus=manifest.cpus,
                memory_mb=manifest.memory_mb,
                disk_mb=manifest.disk.size >> 20,
                idle=False,
                crash_reason="",
                salvage_id=None,
                warnings=() if manifest.frozen or manifest.disk_synced else (_UNSYNCED,),
                node=self._coordinator.member_id,
            )
            if timeout is not None or not sandbox.is_live:
                seconds = sandbox.options.timeout if timeout is None else timeout
                running = running.but(started_at=now(), end_at=deadline_in(seconds))
            running = self._records.commit(running, event)
        except BaseException:
            await instance.destroy()
            raise
        self._supervisor.enlist(sandbox.id, instance)
        if former:
            self._supervisor.dismiss(sandbox.id, former, Ending.ROLLED_BACK)
        return running

    async def close(self) -> None:
        """Start nothing from now on, and wait for the starts that are under way."""
        self._closed = True
        while self.starts.under_way:
            await asyncio.sleep(_STARTS_POLL)
