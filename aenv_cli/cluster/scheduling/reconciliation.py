"""A joining node's comparison of the sandboxes that it has with those that etcd gives it."""

import asyncio
import logging
from collections.abc import Container
from contextlib import suppress

from aenv_cli.cluster.ownership.index import Found, SandboxIndex, groups_among
from aenv_cli.cluster.ownership.networks import EtcdNetworks
from aenv_cli.cluster.ownership.sync import OwnerSync
from aenv_cli.cluster.scheduling.admission import Admission
from aenv_cli.cluster.scheduling.failover import take_of
from aenv_cli.cluster.scheduling.migration import Migrations
from aenv_cli.cluster.work_queue import WorkQueue
from aenv_cli.errors import AenvError, NotFound
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.machine.services import machines_folder
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import now
from aenv_cli.runtime.vmm import end_machines

log = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self,
        core: Core,
        node: Node,
        index: SandboxIndex,
        sync: OwnerSync,
        admission: Admission,
        migrations: Migrations,
        networks: EtcdNetworks,
    ) -> None:
        self._core = core
        self._sandboxes = node.sandboxes
        self._drop_membership = node.networks.drop
        self._networks = networks
        self._index = index
        self._sync = sync
        self._admission = admission
        self._migrations = migrations
        self._arrivals = WorkQueue("bring back sandbox", self._finish_arrival, patience=60)

    async def run(self) -> None:
        """The node has just joined, so nothing more can be taken from it. Its VMMs are stopped, or were
        permitted all along."""
        records, sync = self._core.records, self._sync
        owned = {found.id: found for found in await self._index.owned_by(self._core.node_id)}
        await self._networks.take_in()
        await self._leave_gone_networks(owned)
        for sandbox_id in ({sandbox.id for sandbox in records.by_start()} | sync.marks.keys()) - owned.keys():
            was_recorded = sandbox_id in sync.marks
            found = await self._index.get(sandbox_id)
            is_foreign = found.entry.node != self._core.node_id if found else was_recorded
            if is_foreign and records.get(sandbox_id):
                with suppress(NotFound):
                    await self._give_up(sandbox_id)
            else:
                sync.review(sandbox_id)
        for found in owned.values():
            sync.resume(found)
            if not records.get(found.id) and found.id not in sync.marks:
                self._arrivals.plan(found.id)

    async def _leave_gone_networks(self, owned: Container[str]) -> None:
        """A network may have failed over without a member, or been removed, while this node was away."""
        for sandbox in self._core.records.with_networks():
            is_ours = sandbox.id in owned or sandbox.id not in self._sync.marks
            for membership in sandbox.options.networks if is_ours else ():
                if not await self._networks.is_here(sandbox, membership):
                    with suppress(NotFound):
                        await self._drop_membership(sandbox.id, membership, "which is no longer on its node")

    async def _give_up(self, sandbox_id: str) -> None:
        core = self._core
        while sandbox_id in self._admission.launching:
            await end_machines(machines_folder(core.home), but=core.running.names)
            await asyncio.sleep(0.2)
        if instance := core.running.get(sandbox_id):
            await instance.machine.kill()
        async with core.supervisor.locked(sandbox_id) as sandbox:
            is_in_store = sandbox.state == "paused" and sandbox.snapshot_id == self._sync.marks.get(
                sandbox_id
            )
        if not is_in_store:
            name = f"fenced-{sandbox_id}-{now():%Y%m%dT%H%M%S}"
            await self._sandboxes.snapshot(sandbox_id, name=name, memory=sandbox.state != "crashed")
            log.warning("no longer this node's; its copy is kept as %s", name, extra={"sandbox": sandbox_id})
        async with core.supervisor.locked(sandbox_id) as sandbox:
            self._sync.release(sandbox)

    async def _finish_arrival(self, sandbox_id: str) -> None:
        """etcd gives it to this node, whose last process ended before it had stored that."""
        await self._migrations.at_rest(sandbox_id)
        found = await self._index.get(sandbox_id)
        if not found or found.entry.node != self._core.node_id or self._core.records.get(sandbox_id):
            return
        if sandbox_id in self._sync.marks:
            return
        if found.entry.saved:
            await self._migrations.take(take_of(await self._group_of(found)))
        elif not await self._index.write(found, found.entry.model_copy(update={"lost": True})):
            raise AenvError(f"sandbox {sandbox_id} has changed")

    async def _group_of(self, found: Found) -> list[Found]:
        owned = await self._index.owned_by(found.entry.node) if found.entry.sandbox.options.networks else []
        return next((group for group in groups_among(owned) if found in group), [found])

    async def close(self) -> None:
        await self._arrivals.close()
