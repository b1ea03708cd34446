"""How much a project may run and store."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from aenv_cli.errors import QuotaExceeded
from aenv_cli.files import bytes_on_disk
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.projects import Caller, acting_as
from aenv_cli.runtime.records import Sandbox
from aenv_cli.runtime.storage import written_bytes
from aenv_cli.runtime.tasks import SharedWork
from aenv_cli.runtime.tenancy.directory import Project
from aenv_cli.runtime.tenancy.store import Live, ProjectStore


def _raise_it(project: str, flag: str) -> str:
    return f"the operator raises the quota with `aenv project set {project} {flag}`"


class RunningQuota:
    """The sandboxes that run or are idle, and their memory. It holds whoever asks for the start."""

    def __init__(self, store: ProjectStore) -> None:
        self._store = store
        self.live = store.live

    def admit(self, sandbox: Sandbox, memory_mb: int) -> AbstractAsyncContextManager[None]:
        """Surround a sandbox's launch, or refuse it."""
        return self._admit(sandbox, memory_mb) if sandbox.project else nullcontext()

    @asynccontextmanager
    async def _admit(self, sandbox: Sandbox, memory_mb: int) -> AsyncIterator[None]:
        project = (await self._store.read()).projects.get(sandbox.project)
        if not project or (project.sandboxes is None and project.memory_mb is None):
            yield
            return
        async with self._store.starting(
            sandbox, memory_mb, lambda live: _check_running(project, live, sandbox.id, memory_mb)
        ):
            yield


def _check_running(project: Project, live: Live, sandbox_id: str, memory_mb: int) -> None:
    # One that only wakes or moves takes nothing more, and goes on under a quota that has been lowered.
    if live.get(sandbox_id, 0) >= memory_mb:
        return
    others = [size for one, size in live.items() if one != sandbox_id]
    if project.sandboxes is not None and len(others) >= project.sandboxes:
        raise QuotaExceeded(
            f"project {project.name} has reached its quota of running sandboxes, {project.sandboxes}",
            hint=f"pause or remove one, or {_raise_it(project.name, '--sandboxes N')}",
        )
    if project.memory_mb is not None and sum(others) + memory_mb > project.memory_mb:
        raise QuotaExceeded(
            f"project {project.name} uses {sum(others)} of its {project.memory_mb} MiB of memory, "
            f"and this sandbox needs {memory_mb}",
            hint=f"pause or remove one, or {_raise_it(project.name, '--memory SIZE')}",
        )


class DiskUse(Record):
    # The bytes that every node of a cluster knows of, and those that only this one does.
    common: int
    local: int


class DiskQuota:
    def __init__(
        self,
        store: ProjectStore,
        catalog: Catalog,
        layers: LayerStore,
        others: Iterable[Callable[[str], Awaitable[DiskUse]]],
    ) -> None:
        """`others` measure what a project has beside its snapshots and sandboxes."""
        self._store = store
        self._catalog = catalog
        self._layers = layers
        self._others = list(others)
        self._measuring = SharedWork[int]()

    async def check(self, name: str) -> None:
        """Refuse to store more for a project that is full. What is under way may take it past its quota."""
        project = self._store.directory.projects.get(name)
        if (
            project
            and project.disk_mb is not None
            and (used := await self.used(name)) >= project.disk_mb << 20
        ):
            raise QuotaExceeded(
                f"project {name} stores {used >> 20} MiB, and its quota is {project.disk_mb}",
                hint=f"remove snapshots, sandboxes or volumes, or {_raise_it(name, '--disk SIZE')}",
            )

    async def used(self, project: str) -> int:
        async def measure(_: object) -> int:
            here, elsewhere = await asyncio.gather(self.here(project), self._store.bytes_elsewhere(project))
            return here.common + here.local + elsewhere

        return await self._measuring.run(project, measure)

    async def here(self, project: str) -> DiskUse:
        with acting_as(Caller(project, shared=self._store.directory.shared)):
            visible, hidden = self._catalog.snapshots.layers_of_project()
            machines = {
                one.machine.name for one in self._catalog.sandboxes.by_start(["running"]) if one.machine
            }

        def measure() -> DiskUse:
            disks = written_bytes(self._layers.root) if machines else {}
            written = sum(size for disk, size in disks.items() if disk.rpartition("-")[0] in machines)
            return DiskUse(common=sum(map(self._size, visible)), local=sum(map(self._size, hidden)) + written)

        parts = [await asyncio.to_thread(measure), *[await other(project) for other in self._others]]
        return DiskUse(common=sum(one.common for one in parts), local=sum(one.local for one in parts))

    def _size(self, layer: str) -> int:
        return bytes_on_disk(self._layers.path(layer)) or next(
            (copy.size for copy in self._layers.copies(layer)), 0
        )
