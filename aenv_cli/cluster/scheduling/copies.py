"""Spreading the copies of a network over nodes. Each copy starts whole on one of them."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack

from aenv_cli.cluster.membership.lease import NodeLease
from aenv_cli.cluster.peers import Failure, Peers
from aenv_cli.cluster.scheduling.admission import Admission
from aenv_cli.cluster.scheduling.forks import SMALL_FORK, START_SECONDS
from aenv_cli.cluster.scheduling.placement import Need, Placement, can_restore
from aenv_cli.cluster.schema import Member, Stored
from aenv_cli.cluster.store.roots import Roots
from aenv_cli.cluster.work_queue import collecting_work, finished
from aenv_cli.errors import AenvError
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.private_networks import Copy, StartCopies
from aenv_cli.runtime.tasks import uninterruptible


class Share(Record):
    # The snapshot of each member, which is the same in all copies.
    stored: list[Stored]
    copies: list[Copy]


class StartedCopies(Record):
    results: list[Copy | Failure]


class NetworkCopies:
    def __init__(
        self,
        core: Core,
        lease: NodeLease,
        roots: Roots,
        placement: Placement,
        peers: Peers,
        admission: Admission,
    ) -> None:
        self._core = core
        self._lease = lease
        self._roots = roots
        self._placement = placement
        self._peers = peers
        self._admission = admission

    async def place(self, copies: Sequence[Copy], start_here: StartCopies) -> list[Copy | AenvError]:
        members = copies[0].members
        manifests = [self._core.snapshots.get(one.snapshot_id).manifest for one in members]
        need = Need(
            members[0].template_id,
            next((one.frozen.platform for one in manifests if one.frozen), None),
            architecture=manifests[0].architecture,
            size=len(members),
        )
        is_small = len(copies) <= SMALL_FORK and len(copies) * need.size <= self._admission.room
        has_folders = any(one.options.folders_node for one in members)
        if has_folders or (is_small and can_restore(need, self._lease.member)):
            return await start_here(copies)

        async def start(node: Member, share: list[Copy]) -> list[Copy | AenvError]:
            return await (start_here(share) if node.id == self._core.node_id else self._send(node, share))

        return await self._placement.share_out(need, copies, start)

    async def _send(self, node: Member, copies: list[Copy]) -> list[Copy | AenvError]:
        try:
            stored = await asyncio.gather(*(self._roots.hold(one.snapshot_id) for one in copies[0].members))
            share = Share(stored=stored, copies=copies)
            started = await self._peers.call(node, "copies", share, StartedCopies, START_SECONDS)
        except AenvError as error:
            return [error] * len(copies)
        return [one.error if isinstance(one, Failure) else one for one in started.results]

    @uninterruptible
    async def start(self, share: Share, start_here: StartCopies) -> StartedCopies:
        """Start the copies that another node has sent."""
        with ExitStack() as pins, collecting_work() as writes:
            for stored, member in zip(share.stored, share.copies[0].members, strict=True):
                pins.enter_context(self._core.snapshots.pinning(stored.id))
                await self._roots.fetch(stored, member.template_id)
            results = await start_here(share.copies)
            await finished(*writes)
        return StartedCopies(
            results=[Failure.of(one) if isinstance(one, AenvError) else one for one in results]
        )
