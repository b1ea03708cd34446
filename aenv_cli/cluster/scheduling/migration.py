"""A sandbox's change of owner. The new one first secures its snapshot, and then writes the entry.

The members of joined networks move as a group, in one transaction. Any other sandbox is a group by itself.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from aenv_cli.cluster.etcd import EtcdAway, Json
from aenv_cli.cluster.membership.fence import Fence
from aenv_cli.cluster.membership.lease import NodeLease
from aenv_cli.cluster.membership.members import Members
from aenv_cli.cluster.ownership.index import Found, SandboxIndex
from aenv_cli.cluster.ownership.networks import Give
from aenv_cli.cluster.ownership.sync import OwnerSync
from aenv_cli.cluster.peers import Peers
from aenv_cli.cluster.scheduling.handover import Handovers
from aenv_cli.cluster.scheduling.placement import Need, Placement
from aenv_cli.cluster.schema import Entry, Member, Saved
from aenv_cli.cluster.store.roots import Roots
from aenv_cli.cluster.store.snapshots import SharedSnapshots
from aenv_cli.errors import AenvError, Busy, Conflict, NotFound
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
    # The rest of its group.
    others: tuple["Take", ...] = ()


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
        self._groups = node.network_groups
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
    def _moving(self, ids: Sequence[str]) -> Iterator[None]:
        for sandbox_id in self.under_way.keys() & ids:
            raise _is_moving(sandbox_id)
        self.under_way |= dict.fromkeys(ids, ended := asyncio.Event())
        try:
            yield
        finally:
            for sandbox_id in ids:
                del self.under_way[sandbox_id]
            ended.set()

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

    def _group_of(self, sandbox_id: str) -> list[Sandbox]:
        return self._core.members.group_of(sandbox_id) or [self._core.records.find(sandbox_id)]

    async def give_as_asked(self, request: Give) -> None:
        for sandbox in self._group_of(request.sandbox_id):
            if sandbox.options.ports:
                raise Conflict(
                    f"its member {sandbox.options.name or sandbox.id} publishes ports there",
                    hint=f"start the new member through node {self._core.node_id}",
                )
        await self.give(request.sandbox_id, to=request.node)

    @uninterruptible
    async def give(self, sandbox_id: str, *, to_run: bool = False, to: str = "") -> int:
        """Move a sandbox's group to another node, and return its size. After a failure it goes on here."""
        group = self._group_of(sandbox_id)
        if any(one.options.folders_node for one in group):
            raise Conflict(
                "its shared folders are on this node",
                hint="remove it, or use block volumes, which move along",
            )
        ids, running = [one.id for one in group], _running_in(group)
        member = await self._placement.choose(self._need_of(group, to_run, to))
        try:
            with self._placement.sending(member):
                if running:  # Most of it goes to the store while it still runs.
                    await self._groups.checkpoint_with(sandbox_id)
                await self._make_durable(ids)
                with self._moving(ids):
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_QUIET_SECONDS):
                            while any(self._requests[one] for one in running):
                                await asyncio.sleep(0.05)
                    # The locks keep them from running here again until it is certain whose they are.
                    async with self._groups.locked_with(sandbox_id) as group:
                        if [one.id for one in group] != ids:
                            raise _has_changed(sandbox_id)
                        running = _running_in(group)
                        await self._groups.make_idle(group, "paused to move")
                        await self._hand_over(ids, member, running, to_run)
        except AenvError:
            await asyncio.gather(*map(self._wake, running))
            raise
        return len(ids)

    def _need_of(self, group: list[Sandbox], to_run: bool, to: str) -> Need:
        manifests = [self._core.snapshots.get(one.snapshot_id).manifest for one in group]
        architecture, running = manifests[0].architecture, len(_running_in(group))
        saved_on = next((one.frozen.platform for one in manifests if one.frozen), None)
        return Need(
            group[0].template_id,
            self._lease.member.platform_for(architecture) if running else saved_on,
            needs_room=bool(running or to_run),
            avoid=self._core.node_id,
            only=to,
            architecture=architecture,
            size=running + to_run or 1,
        )

    async def _make_durable(self, ids: list[str]) -> None:
        await asyncio.gather(*map(self._sync.make_durable, ids))

    async def _hand_over(self, ids: list[str], member: Member, running: list[str], to_run: bool) -> None:
        with ExitStack() as data:
            for one in ids:
                data.enter_context(self.handovers.sending(member, one, runs=to_run or one in running))
            await self._make_durable(ids)
            first, *others = [await self._offer(one, wake=one in running) for one in ids]
            failure: AenvError = _is_moving(first.sandbox_id)
            try:
                request = first.model_copy(update={"others": tuple(others)})
                await self._peers.call(member, "take", request, Record, TAKE_SECONDS)
            except AenvError as error:
                failure = error
            if await self._sync.is_still_ours(first.sandbox_id):
                raise failure
            for one in ids:
                self._sync.release(self._core.records.find(one))

    async def _offer(self, sandbox_id: str, *, wake: bool) -> Take:
        found = await self._index.get(sandbox_id)
        # No entry has the revision 0, so the request is void if the sandbox is no longer ours.
        revision = found.revision if found and found.entry.node == self._core.node_id else 0
        take = Take(sandbox_id=sandbox_id, revision=revision, wake=wake)
        with suppress(AenvError):  # One that cannot be read must not hold its sandbox here.
            history = self._history.find(sandbox_id)
            egress = await self._core.egress_log.read(sandbox_id)
            take = take.model_copy(update={"history": history, "egress": egress})
        return take

    @uninterruptible
    async def take(self, request: Take) -> Record:
        requests = (request, *request.others)
        self._fence.check()
        with self._moving([one.sandbox_id for one in requests]), ExitStack() as pins:
            group = [await self._offered(one) for one in requests]
            entries = [await self._secured(found.entry, pins) for found in group]
            former, conditions = group[0].entry.node, await self._index.is_whole(group)
            if request.dead_at:
                conditions += self._members.is_still_absent(former, request.dead_at)
            events = [_event_of(found.entry, entry) for found, entry in zip(group, entries, strict=True)]
            self._sync.receive([*zip(await self._claim(group, entries, conditions), events, strict=True)])
            for one in requests:
                self._history.receive(one.sandbox_id, one.history, former)
                self._core.egress_log.receive(one.sandbox_id, one.egress, former)
        await asyncio.gather(*(self._wake(one.sandbox_id) for one in requests if one.wake))
        return Record()

    async def _offered(self, request: Take) -> Found:
        found = await self._index.get(request.sandbox_id)
        is_here = self._core.records.get(request.sandbox_id)
        if is_here or not found or found.revision != request.revision or not found.entry.saved:
            raise _has_changed(request.sandbox_id)
        return found

    async def _secured(self, former: Entry, pins: ExitStack) -> Entry:
        """Return a sandbox's entry for this node, once its snapshots have roots of this node's."""
        core, saved = self._core, former.saved
        assert saved
        core.records.check_name_is_free(former.sandbox.options.name, former.sandbox.project)
        if former.sandbox.options.record:  # Its next step must not take the number of a recorded one.
            await self._shared.refresh()
        secured = {}
        for part, stored in (("snapshot", saved.snapshot), ("salvage", saved.salvage)):
            if stored:
                pins.enter_context(core.snapshots.pinning(stored.id))
                await self._roots.fetch(stored, former.sandbox.template_id)
                secured[part] = await self._roots.hold(stored.id)
        return Entry(
            node=core.node_id,
            token=former.token + 1,
            sandbox=_as_saved(former.sandbox, saved, former.node),
            saved=saved.model_copy(update=secured),
        )

    async def _claim(self, group: list[Found], entries: list[Entry], conditions: list[Json]) -> list[Found]:
        """Return in the term in which the entries were last seen to be ours: any later one reviews them."""
        lease, changes = self._lease, [*zip(group, entries, strict=True)]
        while True:
            term = lease.term
            with suppress(EtcdAway):
                await self._index.write_all(changes, only_if=[lease.is_current, *conditions])
                claimed = [await self._claimed(entry) for entry in entries]
                if term and term == lease.term:
                    return claimed
            await asyncio.sleep(0.5)

    async def _claimed(self, entry: Entry) -> Found:
        current = await self._index.get(entry.sandbox.id)
        if not current or (current.entry.node, current.entry.token) != (entry.node, entry.token):
            raise _has_changed(entry.sandbox.id)
        return current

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


def _has_changed(sandbox_id: str) -> Busy:
    return Busy(f"sandbox {sandbox_id} has changed while it was being moved", hint="try again", cause="moved")


def _running_in(group: list[Sandbox]) -> list[str]:
    return [one.id for one in group if one.state == "running" and not one.is_stopped]


def _event_of(former: Entry, entry: Entry) -> str:
    went_back = entry.sandbox.recovery != former.sandbox.recovery
    return entry.sandbox.recovery if went_back else f"moved here from node {former.node}"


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
