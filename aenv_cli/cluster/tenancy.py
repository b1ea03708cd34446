"""The cluster's projects in etcd: their directory, and what each of them runs."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from aenv_cli.cluster import schema
from aenv_cli.cluster.etcd import Etcd, Item
from aenv_cli.cluster.membership.bootstrap import closing_to_older_nodes
from aenv_cli.cluster.membership.lease import NodeLease
from aenv_cli.cluster.membership.members import Members
from aenv_cli.cluster.membership.watchdog import clock
from aenv_cli.cluster.ownership.sync import OwnerSync
from aenv_cli.cluster.peers import Peers
from aenv_cli.cluster.schema import ADMITTED, LIVE, PROJECTS, STARTING, Member
from aenv_cli.cluster.work_queue import WorkQueue, finished, note
from aenv_cli.errors import AenvError
from aenv_cli.observers import Observers
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.tasks import uninterruptible
from aenv_cli.runtime.tenancy import Directory, DiskUse, Live, Machine

_ASK_SECONDS = 2
_MEASURE_SECONDS = 10


class AskDisk(Record):
    project: str


class EtcdProjectStore:
    def __init__(self, etcd: Etcd, lease: NodeLease, members: Members, peers: Peers, sync: OwnerSync) -> None:
        self._etcd = etcd
        self._lease = lease
        self._members = members
        self._peers = peers
        self._sync = sync
        self.directory = Directory()
        self.on_change = Observers[[]]()
        self._revision = 0
        self._read_at = float("-inf")
        # One read at a time, however many unknown keys come in.
        self._reads = WorkQueue("read the cluster's", lambda _: self._read(), patience=0)
        self._releases = WorkQueue("release", self._release, patience=lease.member.lease_seconds)
        self._turns: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def read(self, *, fresh: bool = False) -> Directory:
        if fresh or clock() - self._read_at >= self._lease.member.lease_seconds:
            await finished(self._reads.plan("projects"))
        return self.directory

    async def follow(self) -> None:
        """Notice a removed key even if the word of the node that removed it was lost."""
        if self.directory.keys:
            await self.read(fresh=True)

    async def _read(self) -> None:
        began = clock()
        for item in await self._etcd.read(
            self._etcd.key(PROJECTS) | {"min_mod_revision": self._revision + 1}
        ):
            self._take(Directory.read(item.value), item.revision)
        self._read_at = began

    def _take(self, directory: Directory, revision: int) -> None:
        if revision > self._revision:
            self.directory, self._revision = directory, revision
            self.on_change.notify()

    @uninterruptible
    async def update(self, change: Callable[[Directory], Directory]) -> None:
        etcd, revision = self._etcd, 0
        while not revision:
            changed, before = change(await self.read(fresh=True)), self._revision
            writes = [etcd.put(PROJECTS, changed.model_dump_json())]
            if changed.projects:
                writes += await closing_to_older_nodes(etcd, self._members, "projects")
            revision = await etcd.commit(writes, only_if=[etcd.is_at(PROJECTS, before)])
        self._take(changed, revision)
        await self._members.refresh()
        await asyncio.gather(*map(self._tell, self._others()))

    def _others(self) -> list[Member]:
        return [one for one in self._members.alive if one.id != self._lease.member.id]

    async def _tell(self, member: Member) -> None:
        with suppress(AenvError):  # It reads the directory again within its lease.
            await self._peers.call(member, "projects", Record(), Record, _ASK_SECONDS)

    async def live(self, project: str) -> Live:
        return (await self._live(project))[0]

    async def _live(self, project: str) -> tuple[Live, int]:
        """Also return the revision of the last admission."""
        etcd, own = self._etcd, schema.project_prefix(project)
        live, starting, admitted = await etcd.read_all(
            etcd.under(own + LIVE), etcd.under(own + STARTING), etcd.key(own + ADMITTED)
        )
        return dict(map(_size_of, [*live, *starting])), admitted[0].revision if admitted else 0

    @asynccontextmanager
    async def counting(self, machine: Machine, check: Callable[[Live], None]) -> AsyncIterator[None]:
        etcd, own = self._etcd, schema.project_prefix(machine.project)
        key, is_written = f"{own}{STARTING}{machine.id}/{machine.memory_mb}", False
        try:
            async with self._turns[machine.project]:
                while True:
                    live, revision = await self._live(machine.project)
                    check(live)
                    writes, is_written = [etcd.put(key, lease=self._lease.id), etcd.put(own + ADMITTED)], True
                    if await etcd.commit(writes, only_if=[etcd.is_at(own + ADMITTED, revision)]):
                        break
            yield
        finally:
            if is_written and machine.is_sandbox:
                note(self._releases.plan(key))
            elif is_written:  # The same request may need the place next, as for a start after a boot.
                await asyncio.shield(self._releases.plan(key))

    async def _release(self, key: str) -> None:
        """Not before the sandbox's entry counts it, so that no other node finds its place free."""
        await self._sync.recorded(key.split("/")[-2])
        await self._etcd.commit([self._etcd.delete(key)])

    async def bytes_elsewhere(self, project: str) -> int:
        async def ask(member: Member) -> int:
            with suppress(AenvError):  # A node that is away must not keep the project from the others.
                question = AskDisk(project=project)
                return (await self._peers.call(member, "disk", question, DiskUse, _MEASURE_SECONDS)).local
            return 0

        return sum(await asyncio.gather(*map(ask, self._others())))

    async def close(self) -> None:
        await self._reads.close()
        await self._releases.close()


def _size_of(item: Item) -> tuple[str, int]:
    *_, sandbox_id, memory_mb = item.key.split("/")
    return sandbox_id, int(memory_mb)
