"""Where the directory is kept, and what projects run: a node's catalog, or in a cluster etcd."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NamedTuple, Protocol

from aenv_cli.observers import Observers
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.projects import within
from aenv_cli.runtime.tasks import in_thread
from aenv_cli.runtime.tenancy.directory import Directory

_META = "projects"

# The MiB of memory of each machine that runs, is idle or is starting, by its ID.
Live = dict[str, int]


class Machine(NamedTuple):
    project: str
    id: str
    memory_mb: int
    # After a sandbox's launch its record counts it. Other machines have no record.
    is_sandbox: bool


class ProjectStore(Protocol):
    # As it was last read or written.
    directory: Directory
    on_change: Observers[[]]

    async def read(self, *, fresh: bool = False) -> Directory:
        """Return the directory as of a lease ago at most, or with `fresh` as of this call."""

    async def update(self, change: Callable[[Directory], Directory]) -> None:
        """Make a change durable. `change` may be called more than once."""

    async def live(self, project: str) -> Live: ...

    def counting(self, machine: Machine, check: Callable[[Live], None]) -> AbstractAsyncContextManager[None]:
        """Count a machine as live during the block, unless `check` raises. No two checks overlap."""

    async def bytes_elsewhere(self, project: str) -> int:
        """Return what other nodes alone store for a project."""


class CatalogStore:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._starting: defaultdict[str, Live] = defaultdict(dict)
        self.directory = Directory.read((catalog.get_meta(_META) or "{}").encode())
        self.on_change = Observers[[]]()

    async def read(self, *, fresh: bool = False) -> Directory:
        return self.directory

    async def update(self, change: Callable[[Directory], Directory]) -> None:
        changed = change(self.directory)
        self._catalog.set_meta(_META, changed.model_dump_json())
        self.directory = changed
        self.on_change.notify()
        await in_thread(lambda _: self._catalog.sync())  # A power cut must not bring a removed key back.

    async def live(self, project: str) -> Live:
        return self._live(project)

    def _live(self, project: str) -> Live:
        with within(project):
            return self._catalog.sandboxes.live_memory() | self._starting[project]

    @asynccontextmanager
    async def counting(self, machine: Machine, check: Callable[[Live], None]) -> AsyncIterator[None]:
        check(self._live(machine.project))
        self._starting[machine.project][machine.id] = machine.memory_mb
        try:
            yield
        finally:
            self._starting[machine.project].pop(machine.id, None)

    async def bytes_elsewhere(self, project: str) -> int:
        return 0
