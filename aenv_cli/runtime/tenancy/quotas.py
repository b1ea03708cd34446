"""How much a project may run and store."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial

from aenv_cli.errors import QuotaExceeded
from aenv_cli.files import bytes_on_disk
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.projects import Caller, acting_as, current_project
from aenv_cli.runtime.records import Sandbox, new_id
from aenv_cli.runtime.storage import written_bytes
from aenv_cli.runtime.tasks import SharedWork
from aenv_cli.runtime.tenancy.directory import Project
from aenv_cli.runtime.tenancy.store import Live, Machine, ProjectStore

# A measurement walks a project's files on every node, so starts do not each wait for one.
_MEASURED_SECONDS = 5


def _raise_it(project: str, flag: str) -> str:
    return f"the operator raises the quota with `aenv project set {project} {flag}`"


class RunningQuota:
    """The machines that run or are idle, and their memory."""

    def __init__(self, store: ProjectStore) -> None:
        self._store = store
        self.live = store.live

    def admit(self, sandbox: Sandbox, memory_mb: int) -> AbstractAsyncContextManager[None]:
        """Surround a sandbox's launch, or refuse it. The quota holds whoever asks for the start."""
        machine = Machine(sandbox.project, sandbox.id, memory_mb, is_sandbox=True)
        return self._admit(machine) if machine.project else nullcontext()

    def admit_temporary(self, memory_mb: int) -> AbstractAsyncContextManager[None]:
        """Surround the life of a machine that builds, boots a template or grades for the caller."""
        machine = Machine(current_project(), new_id(), memory_mb, is_sandbox=False)
        return self._admit(machine) if machine.project else nullcontext()

    @asynccontextmanager
    async def _admit(self, machine: Machine) -> AsyncIterator[None]:
        project = (await self._store.read()).projects.get(machine.project)
        if not project or (project.sandboxes is None and project.memory_mb is None):
            yield
            return
        async with self._store.counting(machine, partial(_check_running, project, machine)):
            yield


def _check_running(project: Project, machine: Machine, live: Live) -> None:
    # One that only wakes or moves takes nothing more, and goes on under a quota that has been lowered.
    if live.get(machine.id, 0) >= machine.memory_mb:
        return
    others = [size for one, size in live.items() if one != machine.id]
    if project.sandboxes is not None and len(others) >= project.sandboxes:
        raise QuotaExceeded(
            f"project {project.name} has reached its quota of running sandboxes, {project.sandboxes}",
            hint=f"pause or remove one, or {_raise_it(project.name, '--sandboxes N')}",
        )
    if project.memory_mb is not None and sum(others) + machine.memory_mb > project.memory_mb:
        raise QuotaExceeded(
            f"project {project.name} uses {sum(others)} of its {project.memory_mb} MiB of memory, "
            f"and this needs {machine.memory_mb} more",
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
        volume_layers: Callable[[str], AbstractAsyncContextManager[set[str]]],
        files: Iterable[Callable[[str], Awaitable[int]]],
    ) -> None:
        """`files` measure what a project has on this node that is no layer."""
        self._store = store
        self._catalog = catalog
        self._layers = layers
        self._volume_layers = volume_layers
        self._files = list(files)
        # When each project was last measured, and its bytes.
        self._measured: dict[str, tuple[float, int]] = {}
        self._measuring = SharedWork[int]()

    async def check(self, name: str, *, afresh: bool) -> None:
        """Refuse to store more for a project that is full. What is under way may take it past its quota."""
        project = self._store.directory.projects.get(name)
        if not project or project.disk_mb is None:
            return
        at, used = self._measured.get(name, (float("-inf"), 0))
        if afresh or used >= project.disk_mb << 20 or time.monotonic() - at > _MEASURED_SECONDS:
            used = await self.used(name)
        if used >= project.disk_mb << 20:
            raise QuotaExceeded(
                f"project {name} stores {used >> 20} MiB, and its quota is {project.disk_mb}",
                hint=f"remove snapshots, sandboxes or volumes, or {_raise_it(name, '--disk SIZE')}",
            )

    async def used(self, project: str) -> int:
        async def measure(_: object) -> int:
            here, elsewhere = await asyncio.gather(self.here(project), self._store.bytes_elsewhere(project))
            self._measured[project] = time.monotonic(), (used := here.common + here.local + elsewhere)
            return used

        return await self._measuring.run(project, measure)

    async def here(self, project: str) -> DiskUse:
        files = sum([await measure(project) for measure in self._files])
        async with self._volume_layers(project) as of_volumes:
            with acting_as(Caller(project, shared=self._store.directory.shared)):
                visible, hidden, shared = self._catalog.snapshots.layers_of_project()
                running = self._catalog.sandboxes.by_start(["running"])
                machines = {one.machine.name for one in running if one.machine}
            common = (visible | of_volumes) - shared
            return await asyncio.to_thread(self._measure, common, hidden - common - shared, machines, files)

    def _measure(self, common: set[str], local: set[str], machines: set[str], files: int) -> DiskUse:
        disks = written_bytes(self._layers.root) if machines else {}
        written = sum(size for disk, size in disks.items() if disk.rpartition("-")[0] in machines)
        return DiskUse(
            common=sum(map(self._size, common)), local=sum(map(self._size, local)) + written + files
        )

    def _size(self, layer: str) -> int:
        return bytes_on_disk(self._layers.path(layer)) or next(
            (copy.size for copy in self._layers.copies(layer)), 0
        )
