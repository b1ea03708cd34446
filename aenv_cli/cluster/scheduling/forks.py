"""Spreading a large fork over nodes."""

import asyncio
from collections import defaultdict
from contextlib import ExitStack

from aenv_cli.cluster.peers import Failure, Peers
from aenv_cli.cluster.scheduling.admission import Admission
from aenv_cli.cluster.scheduling.placement import Need, Placement
from aenv_cli.cluster.schema import Member, Stored
from aenv_cli.cluster.store.roots import Roots
from aenv_cli.cluster.work_queue import collecting_work, finished
from aenv_cli.errors import AenvError, Busy
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.coordinator import StartChildren
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.records import Sandbox, Snapshot
from aenv_cli.runtime.tasks import uninterruptible

# Up to this many children start beside their parent, which needs no upload and shares its memory.
SMALL_FORK = 8
START_SECONDS = 600


class Children(Record):
    stored: Stored
    children: list[Sandbox]


class Started(Record):
    results: list[Sandbox | Failure]


class Forks:
    def __init__(
        self, core: Core, roots: Roots, placement: Placement, peers: Peers, admission: Admission
    ) -> None:
        self._core = core
        self._roots = roots
        self._placement = placement
        self._peers = peers
        self._admission = admission

    async def place(
        self, children: list[Sandbox], snapshot: Snapshot, start_here: StartChildren
    ) -> list[Sandbox | AenvError]:
        if len(children) <= min(SMALL_FORK, self._admission.room) or children[0].options.folders_node:
            return await start_here(children, snapshot)
        frozen = snapshot.manifest.frozen
        need = Need(
            children[0].template_id,
            frozen.platform if frozen else None,
            architecture=snapshot.manifest.architecture,
        )
        members = await self._placement.spread(need, len(children))
        shares: defaultdict[Member, list[Sandbox]] = defaultdict(list)
        with ExitStack() as sending:
            for member, child in zip(members, children, strict=False):
                shares[member].append(child)
                sending.enter_context(self._placement.sending(member))
            started = await asyncio.gather(
                *(
                    start_here(share, snapshot)
                    if one.id == self._core.node_id
                    else self._send(one, share, snapshot)
                    for one, share in shares.items()
                )
            )
        full = Busy("no node of the cluster has room", hint="try again later, or add a node")
        return [result for share in started for result in share] + [full] * (len(children) - len(members))

    async def _send(
        self, member: Member, share: list[Sandbox], snapshot: Snapshot
    ) -> list[Sandbox | AenvError]:
        try:
            request = Children(stored=await self._roots.hold(snapshot.id), children=share)
            started = await self._peers.call(member, "children", request, Started, START_SECONDS)
        except AenvError as error:
            return [error] * len(share)
        return [one.error if isinstance(one, Failure) else one for one in started.results]

    @uninterruptible
    async def start(self, request: Children, start_here: StartChildren) -> Started:
        """Start the share of a fork that another node has sent."""
        with self._core.snapshots.pinning(request.stored.id), collecting_work() as writes:
            await self._roots.fetch(request.stored, request.children[0].template_id)
            snapshot = self._core.snapshots.get(request.stored.id)
            results = await start_here(request.children, snapshot)
            await finished(*writes)
        return Started(results=[Failure.of(one) if isinstance(one, AenvError) else one for one in results])
