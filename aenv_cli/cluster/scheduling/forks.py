"""Spreading a large fork over nodes."""

from aenv_cli.cluster.peers import Failure, Peers
from aenv_cli.cluster.scheduling.admission import Admission
from aenv_cli.cluster.scheduling.placement import Need, Placement
from aenv_cli.cluster.schema import Member, Stored
from aenv_cli.cluster.store.roots import Roots
from aenv_cli.cluster.work_queue import collecting_work, finished
from aenv_cli.errors import AenvError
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

        async def start(member: Member, share: list[Sandbox]) -> list[Sandbox | AenvError]:
            is_here = member.id == self._core.node_id
            return await (start_here(share, snapshot) if is_here else self._send(member, share, snapshot))

        return await self._placement.share_out(need, children, start)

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
