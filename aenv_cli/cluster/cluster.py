"""A node as a member of a cluster: its parts, put together, and how it joins, drains and leaves."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

from aenv_cli.cluster.coordinator import EtcdCoordinator
from aenv_cli.cluster.etcd import Etcd, check_url, tls_context
from aenv_cli.cluster.feeds import Deliver, Feeds, Target
from aenv_cli.cluster.membership.bootstrap import found_or_join
from aenv_cli.cluster.membership.fence import Fence
from aenv_cli.cluster.membership.lease import BEATS_PER_LEASE, NodeLease
from aenv_cli.cluster.membership.members import Members
from aenv_cli.cluster.ownership.checkpoints import take_checkpoints
from aenv_cli.cluster.ownership.index import SandboxIndex
from aenv_cli.cluster.ownership.networks import EtcdNetworks
from aenv_cli.cluster.ownership.removals import Removals
from aenv_cli.cluster.ownership.sync import OwnerSync
from aenv_cli.cluster.ownership.volumes import EtcdVolumes
from aenv_cli.cluster.peers import Peers
from aenv_cli.cluster.scheduling.admission import Admission
from aenv_cli.cluster.scheduling.copies import NetworkCopies
from aenv_cli.cluster.scheduling.drain import drain
from aenv_cli.cluster.scheduling.failover import Failover
from aenv_cli.cluster.scheduling.forks import Forks
from aenv_cli.cluster.scheduling.migration import Migrations
from aenv_cli.cluster.scheduling.placement import Load, Placement
from aenv_cli.cluster.scheduling.reconciliation import Reconciler
from aenv_cli.cluster.scheduling.routing import Routing
from aenv_cli.cluster.schema import LAYOUT_WITH_PROJECTS, NODES, NODES_CHANGED, ClusterConfig, Member
from aenv_cli.cluster.secrets import EtcdSecretStore
from aenv_cli.cluster.store.collection import collect
from aenv_cli.cluster.store.roots import Roots
from aenv_cli.cluster.store.snapshots import SharedSnapshots
from aenv_cli.cluster.swarm import Relay, RosterFeed
from aenv_cli.cluster.tenancy import EtcdProjectStore
from aenv_cli.errors import AenvError, Conflict
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.backends import Backends
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.tasks import in_background
from aenv_cli.runtime.vmm.host import boot_id

log = logging.getLogger(__name__)

_CORDONED = "cluster:cordoned"
_ASK_SECONDS = 2
_LAST_UPLOADS_SECONDS = 60

Duty = Callable[[], Awaitable[object]]


class AskLoad(Record):
    snapshot_id: str


class Cluster:
    def __init__(self, core: Core, config: ClusterConfig, etcd: Etcd, fence: Fence, lease: NodeLease) -> None:
        self._core = core
        self.config = config
        self.etcd = etcd
        self.fence = fence
        self.lease = lease
        self.peers = peers = Peers(config.secret, tls_context(core.settings.cluster_ca))
        self.members = members = Members(etcd)
        members.on_absent.add(peers.give_up)
        self.relay = Relay(core.home.run)
        self._roster = RosterFeed(core, config, members)
        self.index = index = SandboxIndex(etcd)
        self.routing = Routing(etcd, index, members)
        self.placement = placement = Placement(members, self._ask_load)
        self._roots = roots = Roots(core, config)
        self.sync = sync = OwnerSync(core, config, index, lease, roots)
        self.shared = shared = SharedSnapshots(core, config, etcd, lease, roots)
        self.admission = admission = Admission(core, fence, lease, index, roots)
        self.forks = forks = Forks(core, roots, placement, peers, admission)
        self.copies = NetworkCopies(core, lease, roots, placement, peers, admission)
        self.networks = EtcdNetworks(core, etcd, lease, members, peers, index, sync)
        self.removals = removals = Removals(core, members, peers)

        coordinator = EtcdCoordinator(lease.member, fence, admission, forks, shared, sync, index, removals)
        self.projects = EtcdProjectStore(etcd, lease, members, peers, sync)
        self._volumes = EtcdVolumes(core, config, etcd, lease, roots, index, members, peers)
        backends = Backends(
            projects=self.projects,
            secrets=EtcdSecretStore(etcd, config, roots.store),
            volumes=self._volumes,
            networks=self.networks,
            place_network_copies=self.copies.place,
        )
        self.node = Node(core, coordinator, backends)

        self.migrations = Migrations(
            core, self.node, fence, lease, members, index, roots, shared, sync, placement, peers
        )
        self._failover = Failover(core.node_id, members, index, placement, peers)
        self._reconciler = Reconciler(core, self.node, index, sync, admission, self.migrations, self.networks)

    @classmethod
    @asynccontextmanager
    async def join(cls, core: Core, url: str) -> AsyncIterator["Cluster"]:
        """Be a member that the others reach at `url`. The node starts only once it knows what is its own.

        Leaving pauses what runs, and uploads it.
        """
        settings, fence = core.settings, Fence(core.home)
        async with AsyncExitStack() as stack:
            if core.home.cluster_file.exists():
                fence.guard()
            # The lease has connections of its own, so that no flood of requests can starve it.
            etcd, lifeline = Etcd(settings), Etcd(settings)
            stack.push_async_callback(etcd.close)
            stack.push_async_callback(lifeline.close)
            platform, *other_platforms = (await core.supervisor.services()).platforms()
            member = Member(
                id=core.node_id,
                url=check_url(url, "--advertise"),
                hostname=socket.gethostname(),
                platform=platform,
                other_platforms=tuple(other_platforms),
                lease_seconds=settings.lease_seconds,
                layout=LAYOUT_WITH_PROJECTS,
                cordoned=bool(core.catalog.get_meta(_CORDONED)),
            )
            config, home = await found_or_join(etcd, core.home, settings), core.home.root.stat()
            lease = NodeLease(lifeline, fence, member, f"{boot_id()} {home.st_dev} {home.st_ino}")
            cluster = cls(core, config, etcd, fence, lease)
            await cluster._start(stack)
            yield cluster

    async def _start(self, stack: AsyncExitStack) -> None:
        def keep(work: Coroutine[object, object, None], what: str) -> None:
            stack.push_async_callback(_end, in_background(work, what))

        for part in (self.peers, self._roster, self.sync, self.shared, self._failover, self._reconciler):
            stack.push_async_callback(part.close)
        stack.push_async_callback(self.projects.close)
        stack.push_async_callback(self.networks.close)
        await self.lease.join()
        stack.push_async_callback(self._leave)
        keep(self.lease.keep(), "keep the node's lease")
        await self._reconcile()
        await self.members.refresh()
        await self._roster.refresh()
        self.shared.review()
        await self._volumes.take_in()
        for what, seconds, duty in self._duties():
            keep(_repeat(what, seconds, duty), what)
        stack.push_async_callback(self._finish_uploads)
        await stack.enter_async_context(self.node.started())
        stack.push_async_callback(self._turn_callers_away)

    def _duties(self) -> Iterator[tuple[str, float, Duty]]:
        """What the node does again and again, and the seconds between."""
        lease = self.lease.member.lease_seconds
        yield "review the node's sandboxes", lease / BEATS_PER_LEASE / 4, self._reconcile
        yield "look at the other nodes", lease / BEATS_PER_LEASE, self._look_around
        yield "keep the storage process's roster", lease / BEATS_PER_LEASE, self._roster.refresh
        yield "read the cluster's keys", lease / BEATS_PER_LEASE, self.projects.follow
        yield "read the cluster's templates", 2 * lease, self.shared.refresh
        yield "delete unused roots", lease, self._sweep
        grace = self._core.settings.store_grace_hours * 3600
        yield "free the store", 40 * lease, partial(collect, self.etcd, self.config, self._roots, grace)
        if interval := self._core.settings.checkpoint_seconds:
            yield "take checkpoints", interval / 4, self._take_checkpoints

    async def _reconcile(self) -> None:
        await self.lease.settle(self._reconciler.run)

    async def _look_around(self) -> None:
        await self.members.refresh()
        self._failover.look()

    async def _sweep(self) -> None:
        if self.fence.is_open:
            await self._roots.sweep(self.sync.names)

    async def _take_checkpoints(self) -> None:
        if self.fence.is_open:
            await take_checkpoints(self._core, self.node.network_groups, self.sync)

    async def _turn_callers_away(self) -> None:
        if self.fence.is_open:
            with suppress(AenvError):
                await self.lease.set_cordoned(True)

    async def _finish_uploads(self) -> None:
        if self.fence.is_open:
            try:
                async with asyncio.timeout(_LAST_UPLOADS_SECONDS):
                    await asyncio.gather(self.sync.flush(), self.shared.settled())
            except (AenvError, TimeoutError) as error:
                log.error("not all that was paused is in the store: %s", error or "the upload takes too long")

    async def _leave(self) -> None:
        if not self._core.running:
            self.fence.dismiss()
            with suppress(AenvError):
                await self.lease.leave()

    async def _ask_load(self, member: Member, snapshot_id: str) -> Load:
        if member.id == self.node.id:
            return self.admission.load(snapshot_id)
        return await self.peers.call(member, "load", AskLoad(snapshot_id=snapshot_id), Load, _ASK_SECONDS)

    async def cordon(self, cordoned: bool, *, lasting: bool = True) -> None:
        """Keep new sandboxes away from this node, or let them come. Unless `lasting`, a restart undoes it."""
        if lasting:
            self._core.catalog.set_meta(_CORDONED, "yes" if cordoned else "")
        await self.lease.set_cordoned(cordoned)

    async def drain(self, on_moved: Callable[[int, int], None]) -> tuple[int, list[AenvError]]:
        """Move every sandbox away. Return how many went, and why the others stayed."""
        moved, failures = await drain(self._core, self.admission, self.migrations, on_moved)
        await self.shared.settled()
        return moved, failures

    async def living_node(self, reference: str) -> Member:
        state = await self.members.find(reference)
        if not state.is_alive:
            raise Conflict(
                f"node {state.member.id} is down", hint="start it, or forget it with `aenv node rm`"
            )
        return state.member

    def feeds(self, target: Target, deliver: Deliver) -> Feeds:
        return Feeds(self.node.id, self.members, self.peers, target, deliver)

    def describe(self, member: Member) -> dict[str, object]:
        status = "fenced" if not self.fence.is_open else "cordoned" if member.cordoned else "ready"
        platform = member.platform.model_dump(exclude={"state_format"})
        return {"clusterID": self.config.id, "url": member.url, "status": status, "platform": platform}

    async def remove_node(self, reference: str) -> None:
        """Forget a node that is gone for good, and the sandboxes that were lost with it."""
        state = await self.members.find(reference)
        node = state.member.id
        owned = [] if state.is_alive else await self.index.owned_by(node)
        conditions = self.members.is_still_absent(node, state.revision)
        if all(found.entry.lost for found in owned):
            removed = [await self.index.write(found, None, only_if=conditions) for found in owned]
            changes = [self.etcd.delete(NODES + node), self.etcd.put(NODES_CHANGED)]
            if all(removed) and await self.etcd.commit(changes, only_if=conditions):
                return
        raise Conflict(
            f"node {node} is alive, or its sandboxes are not taken over yet",
            hint="drain it, stop it, and wait",
        )


async def _repeat(what: str, seconds: float, duty: Duty) -> None:
    was_failing = False
    while True:
        await asyncio.sleep(seconds)
        try:
            await duty()
            was_failing = False
        except Exception as error:
            if not was_failing:
                log.warning("cannot %s: %s", what, error, exc_info=not isinstance(error, AenvError))
            was_failing = True


async def _end(task: "asyncio.Task[object]") -> None:
    task.cancel()
    await asyncio.wait([task])
