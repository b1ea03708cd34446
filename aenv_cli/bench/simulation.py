"""The real placement, routing and directory on a real etcd, with hosts that exist only as counters."""

import random
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aenv_cli.cluster.etcd import Etcd, EtcdAway, Json
from aenv_cli.cluster.membership.members import Members
from aenv_cli.cluster.ownership.index import SandboxIndex
from aenv_cli.cluster.scheduling.placement import Load, Need, Placement
from aenv_cli.cluster.scheduling.routing import Routing
from aenv_cli.cluster.schema import ALIVE, NODES, Entry, Member
from aenv_cli.config import Settings
from aenv_cli.registry.manifest import Platform
from aenv_cli.runtime.records import Sandbox, SandboxOptions, new_id, now

PLATFORM = Platform(vmm="firecracker", version="1.16.1", state_format="10", accelerator="kvm", cpu="T2S")
_TEMPLATE = "0123456789abcdef0123"
_CPUS = 128
# Each takes four of a transaction's operations.
_SANDBOXES_PER_WRITE = 30


class Simulation:
    def __init__(self, etcd: Etcd, capacity: int) -> None:
        self.etcd = etcd
        self.members = Members(etcd)
        self.index = SandboxIndex(etcd)
        self.routing = Routing(etcd, self.index, self.members)
        self.placement = Placement(self.members, self.load_of)
        self.capacity = capacity
        self.running: Counter[str] = Counter()
        self.ids: list[str] = []
        self.hosts_asked = 0

    async def load_of(self, member: Member, snapshot_id: str) -> Load:
        self.hosts_asked += 1
        count = self.running[member.id]
        return Load(
            sandboxes=count,
            room=self.capacity - count,
            cpus=_CPUS,
            cpu_share=0,
            memory_share=count / self.capacity,
            has_snapshot=count > 0,
        )

    async def add_nodes(self, count: int, **changes: object) -> list[Member]:
        members = []
        for _ in range(count):
            node = new_id()
            member = Member(
                id=node, url=f"http://{node}.invalid", hostname=node, platform=PLATFORM, lease_seconds=15
            )
            members.append(member.model_copy(update=changes))
            await self._write(
                [self.etcd.put(NODES + node, members[-1].model_dump_json()), self.etcd.put(ALIVE + node)]
            )
        await self.members.refresh()
        return members

    async def _write(self, changes: list[Json]) -> None:
        with suppress(EtcdAway):  # A long write may outlast the time that a node allows.
            await self.etcd.commit(changes)
            return
        await self.etcd.commit(changes)

    def _entry(self, node: str) -> Entry:
        sandbox = Sandbox(
            id=new_id(),
            options=SandboxOptions(secure=True, metadata={"number": str(len(self.ids))}),
            state="running",
            template_id=_TEMPLATE,
            template_name="base",
            snapshot_id=_TEMPLATE,
            parent_id=_TEMPLATE,
            cpus=2,
            memory_mb=1024,
            disk_mb=65536,
            created_at=now(),
            started_at=now(),
            end_at=now(),
            access_token="0" * 48,
        )
        self.running[node] += 1
        self.ids.append(sandbox.id)
        return Entry(node=node, sandbox=sandbox)

    async def fill(self, count: int) -> None:
        """Add sandboxes in bulk, with the keys that `create` writes."""
        members = self.members.alive
        for start in range(0, count, _SANDBOXES_PER_WRITE):
            numbers = range(start, min(count, start + _SANDBOXES_PER_WRITE))
            entries = [self._entry(members[number % len(members)].id) for number in numbers]
            await self._write([change for entry in entries for change in self.index.changes(None, entry)])

    async def create(self) -> Member:
        member = await self.placement.choose(
            Need(_TEMPLATE, PLATFORM, can_boot=True, architecture=PLATFORM.architecture)
        )
        with self.placement.sending(member):
            assert await self.index.write(None, self._entry(member.id))
        return member

    async def look_up(self) -> None:
        """As a gateway does that has not seen the sandbox before."""
        found, owner = await self.routing.look_up(random.choice(self.ids))
        assert found and owner

    async def list_page(self) -> None:
        rows, _ = await self.index.page(lambda _: True, 100, newest_first=True, past=None)
        assert rows


@asynccontextmanager
async def simulation(
    url: str, *, prefix: str = "/simulation", capacity: int = 1000
) -> AsyncIterator[Simulation]:
    etcd = Etcd(Settings(etcd=(url,), etcd_prefix=prefix))
    try:
        yield Simulation(etcd, capacity)
    finally:
        await etcd.close()
