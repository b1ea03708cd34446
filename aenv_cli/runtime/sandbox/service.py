"""A sandbox's life: start, pause, resume, snapshot, fork, roll back and remove."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from datetime import datetime
from pathlib import Path

from aenv_cli.errors import AenvError, Conflict, Incompatible, InvalidInput, LimitExceeded
from aenv_cli.runtime.coordinator import Coordinator
from aenv_cli.runtime.machine.drives import has_newer_volumes
from aenv_cli.runtime.machine.guest import Guest
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.machine.outages import describe_failure
from aenv_cli.runtime.machine.running import RunningMachines
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.projects import current_project
from aenv_cli.runtime.records import (
    MainProcess,
    Sandbox,
    SandboxOptions,
    Snapshot,
    check_name,
    new_id,
    new_token,
    now,
)
from aenv_cli.runtime.sandbox.activity import Activity
from aenv_cli.runtime.sandbox.deadlines import deadline_in
from aenv_cli.runtime.sandbox.errors import not_running
from aenv_cli.runtime.sandbox.inheritance import inherit, with_options
from aenv_cli.runtime.sandbox.interruptions import (
    blame_the_host_if_due,
    may_be_an_interruption,
    raise_if_ended,
)
from aenv_cli.runtime.sandbox.main_process import guest_of
from aenv_cli.runtime.sandbox.records import SandboxRecords
from aenv_cli.runtime.sandbox.removal import Remover
from aenv_cli.runtime.sandbox.saving import Saver
from aenv_cli.runtime.sandbox.starting import Starter
from aenv_cli.runtime.sandbox.supervisor import Supervisor
from aenv_cli.runtime.sandbox.timeouts import Timeouts
from aenv_cli.runtime.snapshot.service import Snapshots, derive
from aenv_cli.runtime.tasks import uninterruptible
from aenv_cli.runtime.vmm.console import CONSOLE_LOG

log = logging.getLogger(__name__)

FORK_LIMIT = 1024
_BOOTED = "it has booted from the disks that its crash left, so that its volumes keep their newest writes"


class Sandboxes:
    """Each method takes a sandbox's ID, its name or a unique prefix of its ID."""

    def __init__(
        self,
        records: SandboxRecords,
        snapshots: Snapshots,
        running: RunningMachines,
        supervisor: Supervisor,
        activity: Activity,
        starter: Starter,
        saver: Saver,
        remover: Remover,
        timeouts: Timeouts,
        coordinator: Coordinator,
    ) -> None:
        self._records = records
        self._snapshots = snapshots
        self._running = running
        self._supervisor = supervisor
        self._activity = activity
        self._starter = starter
        self._saver = saver
        self._remover = remover
        self._timeouts = timeouts
        self._coordinator = coordinator
        self.starts = starter.starts
        # Callers read the records as they are. Every change goes through a method below.
        self.find, self.look_up, self.get = records.find, records.look_up, records.seen
        self.by_start, self.count, self.names = records.by_start, records.count, records.names
        self.events, self.on_change = records.events, records.on_change

    def check_name(self, name: str) -> None:
        """Refuse a name that a new sandbox cannot have."""
        if name:
            check_name(name)
            self._records.check_name_is_free(name)

    @uninterruptible
    async def start(
        self, snapshot: Snapshot, options: SandboxOptions, *, template: Snapshot | None = None
    ) -> Sandbox:
        """Start from `snapshot`, which may be a cold or resized form of the user's `template`."""
        template = template or snapshot
        sandbox = self.new_record(snapshot, options, template)
        event = "; ".join([f"started from {template.label}", *template.warnings])
        started = await self._starter.run(sandbox, snapshot, event, template.label)
        return started.but(warnings=(*template.warnings, *started.warnings))

    @uninterruptible
    async def create(
        self,
        snapshot: Snapshot,
        options: SandboxOptions,
        main: MainProcess,
        *,
        template: Snapshot | None = None,
    ) -> Sandbox:
        """Like `start`, but the sandbox gets no machine until its main process is started."""
        template = template or snapshot
        sandbox = self.new_record(snapshot, options, template).but(
            main=main, node=self._coordinator.member_id
        )
        with self._snapshots.pinning(snapshot.id):
            volumes = self._starter.volumes.registered(sandbox, snapshot)
            async with self._coordinator.admit(sandbox, snapshot), volumes as sandbox:
                created = self._records.commit(sandbox, f"created from {template.label}")
        return created.but(warnings=template.warnings)

    def new_record(self, snapshot: Snapshot, options: SandboxOptions, template: Snapshot) -> Sandbox:
        self.check_name(options.name)
        manifest = snapshot.manifest
        sandbox = Sandbox(
            id=new_id(),
            project=current_project(),
            options=inherit(options, manifest),
            state="paused",
            template_id=template.id,
            template_name=template.names[0] if template.names else "",
            snapshot_id=snapshot.id,
            parent_id=template.id if template.kind in ("template", "snapshot") else manifest.parent,
            cpus=manifest.cpus,
            memory_mb=manifest.memory_mb,
            disk_mb=manifest.disk.size >> 20,
            created_at=now(),
            started_at=now(),
        )
        return _with_new_tokens(sandbox)

    @uninterruptible
    async def rename(self, reference: str, name: str) -> Sandbox:
        check_name(name)
        async with self._supervisor.locked(reference) as sandbox:
            self._records.check_name_is_free(name, sandbox.project)
            renamed = sandbox.but(options=sandbox.options.model_copy(update={"name": name}))
            await self._coordinator.reserve_name(renamed)
            return self._records.commit(renamed, f"renamed to {name}")

    @uninterruptible
    async def pause(self, reference: str, *, memory: bool = True, sync_guest: bool = False) -> bool:
        """Return False if it was not running. Without `memory` only the disk is kept."""
        async with self._supervisor.locked(reference) as sandbox:
            if sandbox.state == "crashed":
                raise not_running(sandbox)
            if sandbox.is_live:
                await self._saver.pause(sandbox, "paused", memory=memory, sync=sync_guest)
            return sandbox.is_live

    async def make_durable(self, reference: str) -> None:
        """Return once its last snapshot would survive a power cut, and in a cluster the loss of this node."""
        await self._snapshots.flush()
        await self._coordinator.make_durable(self.find(reference).id)

    @uninterruptible
    async def resume(
        self,
        reference: str,
        *,
        timeout: int | None = None,
        cold: bool = False,
        cpus: int = 0,
        memory_mb: int = 0,
    ) -> tuple[Sandbox, bool]:
        """Return the sandbox, and False if it was running. A crashed one goes back to its last snapshot.

        `cold` boots from the newest disk in place of restoring the memory. Only a boot takes another size.
        """
        async with self._supervisor.locked(reference) as sandbox:
            if sandbox.is_stopped:
                raise not_running(sandbox)
            wanted = {"cpus": cpus, "memory_mb": memory_mb}
            size = {key: value for key, value in wanted.items() if value not in (0, getattr(sandbox, key))}
            if size and (
                sandbox.is_live or (not cold and self._snapshots.get(sandbox.snapshot_id).manifest.frozen)
            ):
                raise InvalidInput(
                    "a sandbox's size can change only as it boots from its disk",
                    hint="pause it, and pass memory: false",
                )
            if sandbox.state == "running":
                return sandbox, False
            if sandbox.idle:
                return await self._resume(sandbox, None, cold=False), False
            return await self._resume(sandbox, timeout, cold, **size), True

    async def _resume(self, sandbox: Sandbox, timeout: int | None, cold: bool, **size: int) -> Sandbox:
        snapshot = self._snapshots.get(sandbox.snapshot_id)
        newest = self._snapshots.get(sandbox.newest_disk_id) if sandbox.state == "crashed" else snapshot
        # The memory of a crashed one's last snapshot would take its volumes back with it.
        keeps_volumes = not cold and has_newer_volumes(newest.manifest, snapshot.manifest)
        if cold or keeps_volumes or not snapshot.manifest.frozen:
            snapshot = self._snapshots.add_cold(newest, **size)
        resumed = await self._starter.run(sandbox, snapshot, "resumed", sandbox.id, timeout)
        return resumed.but(warnings=(_BOOTED, *resumed.warnings)) if keeps_volumes else resumed

    @uninterruptible
    async def snapshot(
        self,
        reference: str,
        *,
        name: str = "",
        memory: bool = True,
        labels: Mapping[str, str] | None = None,
        expires_in: int = 0,
    ) -> Snapshot:
        """`labels` join the sandbox's. `expires_in` is in seconds, and 0 is never."""
        if name:
            check_name(name)
        async with self._supervisor.locked(reference) as sandbox:
            if sandbox.state == "crashed" and memory:
                raise not_running(sandbox)
            names = (name,) if name else ()
            return await self._saver.snapshot(
                sandbox,
                "snapshot",
                names,
                sync=True,
                memory=memory,
                labels=labels,
                expires_at=deadline_in(expires_in),
            )

    @uninterruptible
    async def newest_disk(self, reference: str) -> Snapshot:
        """Return a snapshot that has the sandbox's disk as it is now. Pin it at once: it may be transient."""
        async with self._supervisor.locked(reference) as sandbox:
            if sandbox.state == "running":
                return await self._saver.snapshot(sandbox, "internal", sync=True, memory=False)
            return self._snapshots.get(sandbox.newest_disk_id)

    def saved_disk(self, reference: str) -> Snapshot:
        """Return a transient snapshot with the newest disk of a sandbox that does not run."""
        sandbox = self.find(reference)
        if sandbox.state == "running":
            raise InvalidInput(
                f"sandbox {sandbox.id} is running, so its disk is still changing",
                hint=f"`aenv snapshot {sandbox.id}` saves it; start that snapshot with --cold",
            )
        last = self._snapshots.get(sandbox.newest_disk_id)
        manifest = derive(
            with_options(last.manifest, sandbox.options.without_networks()), parent=sandbox.parent_id
        )
        return self._snapshots.add_transient(manifest, last.id)

    @uninterruptible
    async def fork(
        self,
        reference: str,
        count: int = 1,
        *,
        timeout: int | None = None,
        labels: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> list[Sandbox | AenvError]:
        """Snapshot once and start `count` times. Each child starts or fails on its own."""
        if count > FORK_LIMIT:
            raise LimitExceeded(f"a fork makes at most {FORK_LIMIT} sandboxes", hint="fork several times")
        async with self._supervisor.locked(reference) as parent:
            if parent.state == "crashed" or parent.is_stopped:
                raise not_running(parent)
            if parent.state == "running":
                snapshot = await self._saver.snapshot(parent, "internal", sync=False)
            else:
                snapshot = self._snapshots.get(parent.snapshot_id)
        children = [child_of(parent, timeout, labels, env) for _ in range(count)]
        with self._snapshots.pinning(snapshot.id):
            return await self._coordinator.place_children(children, snapshot, self.start_children)

    async def start_children(self, children: list[Sandbox], snapshot: Snapshot) -> list[Sandbox | AenvError]:
        turns = asyncio.Semaphore(2 * (os.cpu_count() or 1))

        async def start_child(child: Sandbox) -> Sandbox | AenvError:
            # A copy of its parent's record, which another node may have sent.
            child = child.but(state="paused", stored_id="")
            parent = child.forked_from or child.template_name or child.template_id
            event = f"{'forked' if child.forked_from else 'started'} from {parent}"
            try:
                async with turns:
                    return await self._starter.run(child, snapshot, event, parent, in_crowd=len(children) > 1)
            except AenvError as error:
                log.warning("a fork did not start: %s", error, extra={"sandbox": parent})
                return error

        return await asyncio.gather(*map(start_child, children))

    @uninterruptible
    async def rollback(self, reference: str, target: str) -> Sandbox:
        """Take a sandbox back to a snapshot, in place. What it did since is dropped."""
        async with self._supervisor.locked(reference) as sandbox:
            snapshot = self._snapshots.find(target)
            own, saved = self._snapshots.get(sandbox.snapshot_id).manifest, snapshot.manifest
            if saved.architecture != own.architecture:
                raise Incompatible(
                    f"cannot restore {snapshot.label} in a sandbox of {own.architecture.platform}: "
                    f"it was saved on {saved.architecture.platform}",
                    hint=f"`aenv start {snapshot.label}` starts it as a new sandbox",
                )
            event = f"rolled back to {snapshot.label}"
            return await self._starter.run(
                sandbox.but(parent_id=snapshot.id), snapshot, event, snapshot.label, rolls_back=True
            )

    @uninterruptible
    async def remove(self, reference: str) -> Sandbox:
        with self._supervisor.urgency.removing(self.find(reference).hostname):
            async with self._supervisor.locked(reference) as sandbox:
                await self._remover.remove(sandbox)
                return sandbox

    async def _update(self, reference: str, change: Callable[[Sandbox], Sandbox]) -> Sandbox:
        async with self._supervisor.locked(reference) as sandbox:
            return self._records.commit(change(sandbox))

    async def with_access_token(self, sandbox: Sandbox) -> Sandbox:
        """Give a token for envd to a sandbox that was started without one."""
        if sandbox.access_token:
            return sandbox
        return await self._update(
            sandbox.id, lambda old: old.but(access_token=old.access_token or new_token())
        )

    async def set_options(self, reference: str, **changes: object) -> Sandbox:
        return await self._update(
            reference, lambda old: old.but(options=old.options.model_copy(update=changes))
        )

    async def set_deadline(
        self, reference: str, end: datetime | None, *, only_later: bool = False
    ) -> Sandbox:
        def change(sandbox: Sandbox) -> Sandbox:
            if sandbox.status != "running":
                raise not_running(sandbox)
            is_earlier = end is not None and (sandbox.end_at is None or end <= sandbox.end_at)
            return sandbox if only_later and is_earlier else sandbox.but(end_at=end)

        return await self._update(reference, change)

    @uninterruptible
    async def set_egress(self, reference: str, rules: EgressRules) -> Sandbox:
        async with self._supervisor.locked(reference) as sandbox:
            if sandbox.options.is_internal:
                raise Conflict(
                    f"cannot change the egress rules of sandbox {sandbox.id}: its networks are internal",
                    hint="connect it to a network that has a way out",
                )
            await self._starter.egress.enforce(sandbox.id, rules)
            options = sandbox.options.model_copy(update={"egress": rules})
            return self._records.commit(sandbox.but(options=options), "egress rules changed")

    @asynccontextmanager
    async def guest(
        self, reference: str, *, wake: bool = False, attend: bool = False, explain: bool = False
    ) -> AsyncIterator[Guest]:
        """Yield a running guest. `wake` resumes a paused one; `attend` holds its timeout back meanwhile.

        With `explain`, a link that breaks because the machine has gone is reported by that cause.
        """
        sandbox_id = self.find(reference).id
        with (
            self._activity.using(sandbox_id),
            self._timeouts.attending(sandbox_id) if attend else nullcontext(),
        ):
            sandbox, instance = await self._awake(sandbox_id, wake)
            async with self.guest_in(sandbox, instance, explain=explain) as guest:
                yield guest

    @asynccontextmanager
    async def guest_in(self, sandbox: Sandbox, instance: Instance, *, explain: bool) -> AsyncIterator[Guest]:
        """Like `guest`, for a caller who has the machine already."""
        try:
            yield await guest_of(sandbox, instance)
        except AenvError as error:
            if explain and may_be_an_interruption(error, instance):
                await raise_if_ended(self._records, self._supervisor, sandbox.id, instance)
            await blame_the_host_if_due(error, instance)
            raise

    async def failed_read(self, sandbox_id: str, *, within: float) -> str:
        """Say which store has failed a read of the guest's in the last seconds: the guest cannot tell."""
        instance = self._running.get(sandbox_id)
        failure = await instance.stores.last_failure(within) if instance else None
        return describe_failure(failure) if failure else ""

    def console_log(self, sandbox_id: str) -> Path | None:
        instance = self._running.get(sandbox_id)
        return instance.folder / CONSOLE_LOG if instance else None

    async def _awake(self, reference: str, wake: bool) -> tuple[Sandbox, Instance]:
        async with self._supervisor.locked(reference) as sandbox:
            if sandbox.status != "running" and not (wake and sandbox.status == "paused"):
                raise not_running(sandbox)
            if sandbox.state == "running":
                return sandbox, self._running[sandbox.id]
        await self._wake(sandbox.id)
        return await self._awake(sandbox.id, wake)

    @uninterruptible
    async def _wake(self, sandbox_id: str) -> None:
        async with self._supervisor.locked(sandbox_id) as sandbox:
            if sandbox.state == "paused" and not sandbox.is_stopped:
                await self._resume(sandbox, None, cold=False)


def child_of(
    parent: Sandbox,
    timeout: int | None,
    labels: Mapping[str, str] | None,
    env: Mapping[str, str] | None = None,
) -> Sandbox:
    """Return the record of a new fork."""
    child_id, options = new_id(), parent.options.for_fork(timeout)
    added = {"metadata": {**options.metadata, **(labels or {})}, "env": {**options.env, **(env or {})}}
    own = options.model_copy(update={**added, "name": parent.name_for_fork(child_id)})
    fresh = {"options": own, "forked_from": parent.id, "recovery": ""}
    return _with_new_tokens(parent.but(id=child_id, created_at=now(), idle=False, **fresh))


def _with_new_tokens(sandbox: Sandbox) -> Sandbox:
    return sandbox.but(
        access_token=new_token() if sandbox.options.secure else "",
        traffic_token=new_token() if sandbox.options.private_ports else "",
    )
