"""Everything that one home's node consists of, and how it starts and stops."""

import fcntl
import logging
import os
import resource
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress

from aenv_cli.config import Home, Settings
from aenv_cli.errors import AenvError, Conflict
from aenv_cli.registry.layers import LayerStore
from aenv_cli.runtime import leftovers
from aenv_cli.runtime.build import Builds, Supplies, Uploads
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.eviction import Eviction
from aenv_cli.runtime.fleet import Fleet
from aenv_cli.runtime.idle import IdleWatch
from aenv_cli.runtime.janitor import Janitor
from aenv_cli.runtime.merger import Merger
from aenv_cli.runtime.ports import Ports
from aenv_cli.runtime.reclaim import Reclaimer
from aenv_cli.runtime.records import new_id
from aenv_cli.runtime.sandboxes import Sandboxes
from aenv_cli.runtime.snapshots import Snapshots
from aenv_cli.runtime.space import Space
from aenv_cli.runtime.tasks import step
from aenv_cli.runtime.templates import Templates
from aenv_cli.runtime.transfers import Transfers

log = logging.getLogger(__name__)


class NodeRunning(Conflict):
    """Another process is this home's node."""


class Node:
    def __init__(self, home: Home, settings: Settings, catalog: Catalog) -> None:
        self.home = home
        self.settings = settings
        self.catalog = catalog
        self.id = catalog.get_meta("node_id") or new_id()
        if not catalog.get_meta("node_id"):
            catalog.set_meta("node_id", self.id)
        self.instance_id = new_id()
        # Set before a stop that hands the running sandboxes to the next node, and does not pause them.
        self.leave_running = False
        self.layers = LayerStore(home.layers)
        self.janitor = Janitor(catalog, self.layers)
        self.snapshots = Snapshots(catalog, self.janitor)
        self.fleet = Fleet(home, settings, catalog, self.layers, self.janitor)
        self.sandboxes = Sandboxes(catalog, self.janitor, self.snapshots, self.fleet)
        self.transfers = Transfers(home, catalog, self.layers, self.janitor, self.snapshots, self.fleet)
        self.templates = Templates(catalog, self.janitor, self.snapshots, self.fleet, self.transfers)
        self.ports = Ports(catalog, self.fleet, self.sandboxes)
        uploads = Uploads(home.root / "uploads")
        self.builds = Builds(
            Supplies(
                catalog, self.janitor, self.snapshots, self.fleet, self.transfers, self.templates, uploads
            )
        )
        self.idle = IdleWatch(settings, self.fleet, self.sandboxes)
        self.reclaimer = Reclaimer(settings.reclaim_seconds, self.fleet, self.sandboxes.activity)
        self.merger = Merger(catalog, self.layers, self.janitor, self.fleet)
        self.eviction = Eviction(
            home,
            settings,
            catalog,
            self.layers,
            self.janitor,
            self.fleet,
            self.merger,
            self.transfers,
            self.templates,
        )
        self.space = Space(
            home,
            catalog,
            self.layers,
            self.janitor,
            self.snapshots,
            self.fleet,
            self.merger,
            self.eviction,
            self.sandboxes.spares,
        )

    @classmethod
    @asynccontextmanager
    async def open(cls, home: Home, settings: Settings) -> AsyncIterator["Node"]:
        """Become the home's node. On leaving, what runs is paused, and no process or mount stays."""
        async with AsyncExitStack() as stack:
            with step(f"open {home.root}"):
                home.create()
                stack.enter_context(_only_node(home))
                catalog = Catalog(home.catalog)
                stack.callback(catalog.close)
                _raise_descriptor_limit()
                leftovers.remove_partial_files(home.layers)
                leftovers.drop_unsynced_after_reboot(catalog, LayerStore(home.layers))
                node = cls(home, settings, catalog)
            stack.push_async_callback(node.janitor.close)
            stack.push_async_callback(node._stop)
            node.janitor.consider(*catalog.snapshots.unused())
            for sandbox in catalog.sandboxes.by_start(["paused", "crashed"]):
                node.sandboxes.expiry.follow(sandbox.id, sandbox)
            stack.push_async_callback(node.ports.close)
            node.ports.reopen()
            if node.fleet.was_in_use:
                try:
                    await node.fleet.host()
                except AenvError as error:  # Listings still work, and the next need tries again.
                    log.error("cannot take over from the last node: %s", error)
            yield node

    async def _stop(self) -> None:
        self.janitor.on_settled.clear()
        await self.eviction.close()
        await self.builds.close()
        await self.merger.close()
        for error in [] if self.leave_running else await self.sandboxes.pause_all():
            log.error("left a sandbox running, for the next node to adopt: %s", error)
        await self.sandboxes.spares.close()
        await self.fleet.stop()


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
            os.write(lock.fileno(), b"%d\n" % os.getpid())
        yield


def _raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
