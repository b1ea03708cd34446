"""Where the directory is kept, and what projects run: a node's catalog, or in a cluster etcd."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

from aenv_cli.observers import Observers
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.projects import within
from aenv_cli.runtime.records import Sandbox
from aenv_cli.runtime.tasks import in_thread
from aenv_cli.runtime.tenancy.directory import Directory

_META = "projects"

# The MiB of memory of each sandbox that runs, is idle or is starting, by its ID.
Live = dict[str, int]


class ProjectStore(Protocol):
    # As it was last read or written.
    directory: Directory
    on_change: Observers[[]]

    async def read(self, *, fresh: bool = False) -> Directory:
        """Return the directory as of a lease ago at most, or with `fresh` as of this call."""

    async def update(self, change: Callable[[Directory], Directory]) -> None:
        """Make a change durable. `change` may be called more than once."""

    async def live(self, project: str) -> Live: ...

    def starting(
        self, sandbox: Sandbox, memory_mb: int, check: Callable[[Live], None]
    ) -> AbstractAsyncContextManager[None]:
        """Count a sandbox as live during its launch, unless `check` raises. No two checks overlap."""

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
    async def starting(
        self, sandbox: Sandbox, memory_mb: int, check: Callable[[Live], None]
    ) -> AsyncIterator[None]:
        check(self._live(sandbox.project))
        self._starting[sandbox.project][sandbox.id] = memory_mb
        try:
            yield
        finally:
            self._starting[sandbox.project].pop(sandbox.id, None)

    async def bytes_elsewhere(self, project: str) -> int:
        return 0
