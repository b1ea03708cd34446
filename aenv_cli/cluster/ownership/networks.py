"""Private networks in etcd. A network is on the node that has its members, and on none while it is empty.

Each member has a key below its network's and its node's prefix. A node adds a member only under a *hold*, a
key in the same place, which it gets only if no other node has any there. So a network is never on two nodes.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from aenv_cli.cluster.etcd import BATCH, Etcd, Item, Json
from aenv_cli.cluster.membership.bootstrap import closing_to_older_nodes
from aenv_cli.cluster.membership.lease import NodeLease
from aenv_cli.cluster.membership.members import Members
from aenv_cli.cluster.ownership.index import SandboxIndex
from aenv_cli.cluster.ownership.sync import OwnerSync
from aenv_cli.cluster.peers import Peers
from aenv_cli.cluster.schema import NETWORKS, members_prefix
from aenv_cli.cluster.work_queue import WorkQueue, finished, note
from aenv_cli.errors import AenvError, Busy, Conflict, NotFound
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.private_networks import CatalogDirectory, Copy, PrivateNetwork
from aenv_cli.runtime.private_networks.directory import name_is_taken, parse_network
from aenv_cli.runtime.projects import qualified
from aenv_cli.runtime.records import Membership, Sandbox, new_id

_HOLD_SECONDS, _HOLD_POLL = 45, 0.1
_GIVE_SECONDS = 600


class Give(Record):
    """Asks the owner of a sandbox to move it, with its networks' members, to a node."""

    sandbox_id: str
    node: str


class Presence(NamedTuple):
    node: str
    # Empty for a hold.
    sandbox_id: str


class EtcdNetworks:
    def __init__(
        self,
        core: Core,
        etcd: Etcd,
        lease: NodeLease,
        members: Members,
        peers: Peers,
        index: SandboxIndex,
        sync: OwnerSync,
    ) -> None:
        self._core = core
        self._etcd = etcd
        self._lease = lease
        self._members = members
        self._peers = peers
        self._index = index
        self._sync = sync
        self._releases = WorkQueue("release", self._release, patience=lease.member.lease_seconds)

    async def all(self) -> list[PrivateNetwork]:
        return [_network_in(item) async for page in self._etcd.pages(NETWORKS, size=BATCH) for item in page]

    async def get(self, key: str) -> PrivateNetwork | None:
        item = await self._etcd.get(NETWORKS + key)
        return _network_in(item) if item else None

    async def members(self, network_id: str) -> list[Sandbox]:
        members = (found.entry.shown for found in await self._index.members(network_id))
        return sorted(members, key=lambda one: (one.created_at, one.id))

    async def presences(self, network_id: str) -> list[Presence]:
        """Its members, and then the holds on it."""
        prefix = members_prefix(network_id)
        found = [
            Presence(item.key.removeprefix(prefix).partition("/")[0], item.value.decode())
            for item in await self._etcd.read(self._etcd.under(prefix))
        ]
        return sorted(found, key=lambda one: not one.sandbox_id)

    async def add(self, new: Copy, commit_members: Callable[[], None]) -> None:
        etcd, named = self._etcd, [one for one in new.members if one.options.name]
        records = {NETWORKS + one.key: one.model_dump_json() for one in new.networks}
        writes = [etcd.put(*record) for record in records.items()]
        writes += await closing_to_older_nodes(etcd, self._members, "private networks")
        async with self._holds(new.networks if new.members else ()) as holds:
            if not await etcd.commit([*writes, *holds], only_if=[etcd.is_at(key, 0) for key in records]):
                taken = [one for one in new.networks if await self.get(one.key)]
                raise name_is_taken((taken or new.networks)[0])
            try:
                for member in named:
                    await self._index.reserve_name(member, self._lease.id)
                commit_members()
            except AenvError:
                for member in named:
                    await self._index.release_name(member)
                await etcd.commit([etcd.delete(key) for key in records])
                raise

    async def remove(self, network: PrivateNetwork) -> None:
        etcd = self._etcd
        for node, sandbox_id in await self.presences(network.id):
            if node == self._core.node_id and sandbox_id:
                await self._sync.recorded(sandbox_id)
        await finished(*(self._releases.plan(one) for one in self._releases.keys if network.id in one))
        is_empty = etcd.none_after(etcd.under(members_prefix(network.id)), 0)
        conditions = [is_empty, await self._still_exists(network)]
        if not await etcd.commit([etcd.delete(NETWORKS + network.key)], only_if=conditions):
            raise Conflict(f"network {network.label} has members", hint="try again in a moment")

    async def _still_exists(self, network: PrivateNetwork) -> Json:
        """Raise NotFound unless it does now, and return the condition that it does at a write."""
        item = await self._etcd.get(NETWORKS + network.key)
        if not item or _network_in(item).id != network.id:
            raise NotFound(f"network {network.label} has been removed")
        return self._etcd.is_at(item.key, item.revision)

    @asynccontextmanager
    async def holding(self, networks: Sequence[PrivateNetwork]) -> AsyncIterator[None]:
        etcd, deadline = self._etcd, time.monotonic() + _HOLD_SECONDS
        conditions = [await self._still_exists(one) for one in networks]
        for one in networks:
            conditions += etcd.only_under(members_prefix(one.id), members_prefix(one.id, self._core.node_id))
        async with self._holds(networks) as holds:
            while holds and not (
                await etcd.commit(holds, only_if=conditions) and await self._have_arrived(networks)
            ):
                if time.monotonic() > deadline or self._lease.member.cordoned:
                    message = f"network {networks[0].label} is moving, or getting members on another node"
                    raise Busy(message, hint="try again in a moment", cause="moved")
                for network in networks:
                    await self._bring_here(network)
                await asyncio.sleep(_HOLD_POLL)
            yield

    @asynccontextmanager
    async def _holds(self, networks: Sequence[PrivateNetwork]) -> AsyncIterator[list[Json]]:
        """Yield the writes that take holds. These end once etcd has the members that the block commits."""
        token, ids = new_id(), sorted({one.id for one in networks})
        try:
            yield [self._etcd.put(self._hold_key(one, token), lease=self._lease.id) for one in ids]
        finally:
            if ids:
                note(self._releases.plan(" ".join([token, *ids])))

    def _hold_key(self, network_id: str, token: str) -> str:
        return f"{members_prefix(network_id, self._core.node_id)}hold-{token}"

    async def _release(self, held: str) -> None:
        token, *networks = held.split()
        members = self._core.members
        for sandbox_id in members.one_of_each_group(one.id for one in members.of(*networks)):
            await self._sync.recorded(sandbox_id)
        await self._etcd.commit([self._etcd.delete(self._hold_key(one, token)) for one in networks])

    async def _have_arrived(self, networks: Sequence[PrivateNetwork]) -> bool:
        """etcd gives a node its sandboxes a moment before their records, with their addresses, are here."""
        ids = [one.sandbox_id for network in networks for one in await self.presences(network.id)]
        return all(self._core.records.get(one) or one in self._sync.marks for one in ids if one)

    async def _bring_here(self, network: PrivateNetwork) -> None:
        await self._still_exists(network)
        presences = await self.presences(network.id)
        if not presences or presences[0].node == self._core.node_id or not presences[-1].sandbox_id:
            return
        node, sandbox_id = presences[0]
        if not (owner := await self._members.living(node)):
            raise Busy(
                f"network {network.label} is on node {node}, which does not answer",
                hint="try again in a moment: that node comes back, or another takes over",
                cause="node_unreachable",
            )
        request = Give(sandbox_id=sandbox_id, node=self._core.node_id)
        try:
            await self._peers.call(owner, "give", request, Record, _GIVE_SECONDS)
        except NotFound:  # It has moved or gone meanwhile.
            pass
        except AenvError as error:
            if error.cause != "moved":
                raise type(error)(
                    f"network {network.label} cannot come from node {node} to {request.node}: {error}",
                    hint=error.hint,
                ) from None

    async def take_in(self) -> None:
        """Move the networks of a home that has joined into etcd."""
        catalog = CatalogDirectory(self._core)
        for network in await catalog.all():
            with suppress(Conflict):  # Its members then find that it is not here.
                await self.add(Copy(networks=(network,), members=()), lambda: None)
            await catalog.remove(network)

    async def is_here(self, sandbox: Sandbox, membership: Membership) -> bool:
        """Whether a network of this node's sandbox still exists, and has not gone on elsewhere without it."""
        network = await self.get(qualified(membership.network_name, sandbox.project))
        nodes = {one.node for one in await self.presences(membership.network_id)}
        return bool(network and network.id == membership.network_id) and nodes <= {self._core.node_id}

    async def close(self) -> None:
        await self._releases.close()


def _network_in(item: Item) -> PrivateNetwork:
    return parse_network(item.key.removeprefix(NETWORKS), item.value)
