"""A sandbox's change of owner. The new one first secures its snapshot, and then writes the entry."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from aenv_cli.cluster.etcd import EtcdAway, Json
from aenv_cli.cluster.membership.fence import Fence
from aenv_cli.cluster.membership.lease import NodeLease
from aenv_cli.cluster.membership.members import Members
from aenv_cli.cluster.ownership.index import Found, SandboxIndex
from aenv_cli.cluster.ownership.sync import OwnerSync
from aenv_cli.cluster.peers import Peers
from aenv_cli.cluster.scheduling.handover import Handovers
from aenv_cli.cluster.scheduling.placement import Need, Placement
from aenv_cli.cluster.schema import Entry, Member, Saved
from aenv_cli.cluster.store.roots import Roots
from aenv_cli.cluster.store.snapshots import SharedSnapshots
from aenv_cli.errors import AenvError, Busy, NotFound
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.history import SandboxHistory
from aenv_cli.runtime.network import journal
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Sandbox, now
from aenv_cli.runtime.tasks import uninterruptible

log = logging.getLogger(__name__)

TAKE_SECONDS = 300
# How long a request waits for a move, and a move for the requests that are under way.
_ARRIVAL_SECONDS, _QUIET_SECONDS = 45, 3


class Take(Record):
    sandbox_id: str
    # That of the entry. If it has changed since, the request is void.
    revision: int
    # That of the owner's record, if the owner has died and so cannot hand it over.
    dead_at: int = 0
    wake: bool = False
    history: SandboxHistory | None = None
    egress: list[journal.Entry] | None = None


class Migrations:
    def __init__(
        self,
        core: Core,
        node: Node,
        fence: Fence,
        lease: NodeLease,
        members: Members,
        index: SandboxIndex,
        roots: Roots,
        shared: SharedSnapshots,
        sync: OwnerSync,
        placement: Placement,
        peers: Peers,
    ) -> None:
        self._core = core
        self._sandboxes = node.sandboxes
        self._history = node.history
        self._fence = fence
        self._lease = lease
        self._members = members
        self._index = index
        self._roots = roots
        self._shared = shared
        self._sync = sync
        self._placement = placement
        self._peers = peers
        self.handovers = Handovers(core, peers)
        self.under_way: dict[str, asyncio.Event] = {}
        self._requests: Counter[str] = Counter()

    @contextmanager
    def _moving(self, sandbox_id: str) -> Iterator[None]:
        if sandbox_id in self.under_way:
            raise _is_moving(sandbox_id)
        self.under_way[sandbox_id] = asyncio.Event()
        try:
            yield
        finally:
            self.under_way.pop(sandbox_id).set()

    async def at_rest(self, sandbox_id: str) -> None:
        try:
            async with asyncio.timeout(_ARRIVAL_SECONDS):
                while move := self.under_way.get(sandbox_id):
                    await move.wait()
        except TimeoutError:
            raise _is_moving(sandbox_id) from None

    @contextmanager
    def serving(self, sandbox_id: str) -> Iterator[None]:
        self._requests[sandbox_id] += 1
        try:
            yield
        finally:
            self._requests[sandbox_id] -= 1
            if not self._requests[sandbox_id]:
                del self._requests[sandbox_id]

    @uninterruptible
    async def give(self, sandbox_id: str, *, to_run: bool = False) -> None:
        """Move a sandbox to another node, with its memory. After a failure it goes on here."""
        core = self._core
        sandbox = core.records.find(sandbox_id)
        was_running = sandbox.state == "running"
        manifest = core.snapshots.get(sandbox.snapshot_id).manifest
        saved_on = manifest.frozen.platform if manifest.frozen else None
        need = Need(
            sandbox.template_id,
            self._lease.member.platform_for(manifest.architecture) if was_running else saved_on,
            needs_room=was_running or to_run,
            avoid=core.node_id,
            architecture=manifest.architecture,
        )
        member = await self._placement.choose(need)
        try:
            with self._placement.sending(member):
                if was_running:  # Most of it goes to the store while it still runs.
                    await self._sandboxes.checkpoint(sandbox_id)
                await self._sync.make_durable(sandbox_id)
                with self._moving(sandbox_id):
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_QUIET_SECONDS):
                            while self._requests[sandbox_id] and was_running:
                                await asyncio.sleep(0.05)
                    async with core.supervisor.locked(sandbox_id) as sandbox:
                        was_running = sandbox.state == "running"
                    await self._sandboxes.make_idle(sandbox_id, "paused to move")
                    with self.handovers.sending(member, sandbox_id, runs=was_running or to_run):
                        await self._hand_over(sandbox_id, member, wake=was_running)
        except AenvError:
            if was_running:
                await self._wake(sandbox_id)
            raise

    async def _hand_over(self, sandbox_id: str, member: Member, *, wake: bool) -> None:
        # The lock keeps it from running here again until it is certain whose it is.
        async with self._core.supervisor.locked(sandbox_id) as sandbox:
            if sandbox.state == "running":
                raise Busy(f"sandbox {sandbox_id} was woken while it was being moved", hint="try again")
            await self._sync.make_durable(sandbox_id)
            found = await self._index.get(sandbox_id)
            failure: AenvError = _is_moving(sandbox_id)
            if found and found.entry.node == self._core.node_id:
                try:
                    take = Take(sandbox_id=sandbox_id, revision=found.revision, wake=wake)
                    with suppress(AenvError):  # One that cannot be read must not hold its sandbox here.
                        history = self._history.find(sandbox_id)
                        egress = await self._core.egress_log.read(sandbox_id)
                        take = take.model_copy(update={"history": history, "egress": egress})
                    await self._peers.call(member, "take", take, Record, TAKE_SECONDS)
                except AenvError as error:
                    failure = error
            if await self._sync.is_still_ours(sandbox_id):
                raise failure
            self._sync.release(sandbox)

    @uninterruptible
    async def take(self, request: Take) -> Record:
        core, sandbox_id = self._core, request.sandbox_id
        self._fence.check()
        with self._moving(sandbox_id), ExitStack() as pins:
            found = await self._index.get(sandbox_id)
            is_here = core.records.get(sandbox_id)
            if is_here or not found or found.revision != request.revision or not found.entry.saved:
                raise Busy(f"sandbox {sandbox_id} has changed while it was being moved", hint="try again")
            former, saved = found.entry, found.entry.saved
            core.records.check_name_is_free(former.sandbox.options.name, former.sandbox.project)
            if former.sandbox.options.record:  # Its next step must not take the number of a recorded one.
                await self._shared.refresh()
            secured = {}
            for part, stored in (("snapshot", saved.snapshot), ("salvage", saved.salvage)):
                if stored:
                    pins.enter_context(core.snapshots.pinning(stored.id))
                    await self._roots.fetch(stored, former.sandbox.template_id)
                    secured[part] = await self._roots.hold(stored.id)
            sandbox = _as_saved(former.sandbox, saved, former.node)
            entry = Entry(
                node=core.node_id,
                token=former.token + 1,
                sandbox=sandbox,
                saved=saved.model_copy(update=secured),
            )
            conditions = (
                self._members.is_still_absent(former.node, request.dead_at) if request.dead_at else []
            )
            went_back = sandbox.recovery != former.sandbox.recovery
            event = sandbox.recovery if went_back else f"moved here from node {former.node}"
            self._sync.receive(await self._claim(found, entry, conditions), event)
            self._history.receive(sandbox_id, request.history, former.node)
            core.egress_log.receive(sandbox_id, request.egress, former.node)
        if request.wake:
            await self._wake(sandbox_id)
        return Record()

    async def _claim(self, found: Found, entry: Entry, conditions: list[Json]) -> Found:
        """Return in the term in which the entry was last seen to be ours: any later one reviews it."""
        lease = self._lease
        while True:
            term = lease.term
            with suppress(EtcdAway):
                await self._index.write(found, entry, only_if=[lease.is_current, *conditions])
                current = await self._index.get(found.id)
                if not current or (current.entry.node, current.entry.token) != (entry.node, entry.token):
                    raise Busy(f"sandbox {found.id} has changed while it was being moved", hint="try again")
                if term and term == lease.term:
                    return current
            await asyncio.sleep(0.5)

    async def _wake(self, sandbox_id: str) -> None:
        try:
            async with self._sandboxes.guest(sandbox_id):
                pass
        except NotFound:
            pass
        except AenvError as error:
            log.warning("cannot wake it yet, so its next use will: %s", error, extra={"sandbox": sandbox_id})


def _is_moving(sandbox_id: str) -> Busy:
    return Busy(
        f"sandbox {sandbox_id} is moving to another node", hint="try again in a moment", cause="moved"
    )


def _as_saved(sandbox: Sandbox, saved: Saved, former: str) -> Sandbox:
    """Return a sandbox as its durable snapshot has it. A live one becomes idle, and keeps its timeout."""
    if sandbox.state != "running" and saved.ids == (sandbox.snapshot_id, sandbox.salvage_id):
        return sandbox
    taken_at = saved.taken_at
    return sandbox.but(
        state="crashed" if sandbox.state == "crashed" else "paused",
        idle=sandbox.is_live,
        snapshot_id=saved.snapshot.id,
        salvage_id=saved.ids[1],
        recovery=f"node {former} failed; at {now():%FT%TZ} it went back to its snapshot of {taken_at:%FT%TZ}",
    )
