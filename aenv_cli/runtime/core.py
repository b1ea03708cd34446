"""What one home stores and runs. The core keeps all of it true, and starts or stops no sandbox by itself."""

import fcntl
import logging
import os
import resource
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Self

from aenv_cli import __version__
from aenv_cli.config import Home, Settings
from aenv_cli.errors import AenvError, Conflict
from aenv_cli.registry.layers import LayerStore
from aenv_cli.runtime.catalog import Catalog, startup_cleanup
from aenv_cli.runtime.egress import EgressLog
from aenv_cli.runtime.history import Events, HistoryDatabase
from aenv_cli.runtime.machine.launcher import Launcher
from aenv_cli.runtime.machine.running import RunningMachines
from aenv_cli.runtime.records import new_id
from aenv_cli.runtime.sandbox.activity import Activity
from aenv_cli.runtime.sandbox.adoption import Adoption
from aenv_cli.runtime.sandbox.crashes import Crashes
from aenv_cli.runtime.sandbox.members import Members
from aenv_cli.runtime.sandbox.records import SandboxRecords
from aenv_cli.runtime.sandbox.supervisor import Supervisor
from aenv_cli.runtime.snapshot.durability import Durability
from aenv_cli.runtime.snapshot.service import Snapshots
from aenv_cli.runtime.snapshot.transfers import Transfers
from aenv_cli.runtime.tasks import step

log = logging.getLogger(__name__)


class NodeRunning(Conflict):
    """Another process is this home's node."""


class Core:
    def __init__(self, home: Home, settings: Settings, catalog: Catalog, layers: LayerStore) -> None:
        self.home = home
        self.settings = settings
        self.catalog = catalog
        self.layers = layers
        self.node_id = _node_id(catalog)
        self.durability = Durability(catalog, layers)
        self.snapshots = Snapshots(catalog, self.durability)
        self.history = HistoryDatabase(home.root / "history.db")
        self.events = Events()
        self.records = SandboxRecords(catalog, self.snapshots, self.durability, self.history, self.events)
        self.activity = Activity(self.records)
        self.running = RunningMachines()
        self.egress_log = EgressLog(self.history, self.running)
        self.members = Members(self.records, self.running)
        self.launcher = Launcher(self.running)
        crashes = Crashes(layers, self.records, self.snapshots, self.durability, self.running)
        adoption = Adoption(layers, self.records, self.snapshots, self.durability, self.running, crashes)
        self.supervisor = Supervisor(home, settings, layers, self.records, self.running, crashes, adoption)
        self.transfers = Transfers(home, catalog, layers, self.snapshots, self.supervisor.services)

    @classmethod
    @asynccontextmanager
    async def open(cls, home: Home, settings: Settings) -> AsyncIterator[Self]:
        """Lock the home, and adopt what its last node left. What runs at the end is left to the next."""
        async with AsyncExitStack() as stack:
            with step(f"open {home.root}"):
                home.create()
                stack.enter_context(_only_node(home))
                catalog, layers = Catalog(home.catalog), LayerStore(home.layers)
                stack.callback(catalog.close)
                _raise_descriptor_limit()
                startup_cleanup.remove_partial_files(home.layers)
                startup_cleanup.drop_unsynced_after_reboot(catalog, layers)
                core = cls(home, settings, catalog, layers)
                stack.callback(core.history.close)
            stack.push_async_callback(core.durability.close)
            stack.push_async_callback(core.supervisor.close)
            stack.push_async_callback(core.launcher.close)
            core.durability.consider(*catalog.snapshots.unused())
            if core.supervisor.was_in_use:
                try:
                    await core.supervisor.services()
                except AenvError as error:  # Listings still work, and the next need tries again.
                    log.error("cannot take over from the last node: %s", error)
            yield core


def _node_id(catalog: Catalog) -> str:
    if not (node_id := catalog.get_meta("node_id")):
        catalog.set_meta("node_id", node_id := new_id())
    return node_id


@contextmanager
def _only_node(home: Home) -> Iterator[None]:
    with open(home.run / "node.lock", "a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise NodeRunning(
                f"a node already runs on {home.root}", hint="`aenv daemon stop` stops it"
            ) from None
        lock.truncate(0)
        with suppress(OSError):  # A full disk must not keep the node from removing things.
            os.write(lock.fileno(), f"{os.getpid()} {__version__}\n".encode())
        yield


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
