"""What builds keep for later ones: the disk after each step, and the drives of cache mounts.

Both are cached snapshots, so `aenv df` counts them and `aenv gc --all` drops them.
"""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, MutableMapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from aenv_cli.registry.layers import Lease
from aenv_cli.registry.manifest import LayerChain, Manifest
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.catalog.snapshots import CACHE_MOUNT_PREFIX
from aenv_cli.runtime.projects import qualified
from aenv_cli.runtime.records import Snapshot
from aenv_cli.runtime.snapshot.service import Snapshots, derive


@dataclass(frozen=True)
class CacheMount:
    """Unless it is `locked`, builds that use it at once each get a copy, and the last to end is kept."""

    key: str
    # What it holds at its first use.
    initial: LayerChain
    locked: bool


def cache_mount_key(*facts: object) -> str:
    return CACHE_MOUNT_PREFIX + hashlib.sha256(json.dumps(facts).encode()).hexdigest()


class BuildCache:
    """One build's view of the cache. `lease` keeps all that it finds or adds; `locks` are the node's."""

    def __init__(
        self, catalog: Catalog, snapshots: Snapshots, lease: Lease, locks: MutableMapping[str, asyncio.Lock]
    ) -> None:
        self._catalog = catalog
        self._snapshots = snapshots
        self._lease = lease
        self._locks = locks
        self._added: set[str] = set()

    def lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(qualified(key), asyncio.Lock())

    def find(self, key: str) -> LayerChain | None:
        found = self._catalog.snapshots.cached(key)
        if found:
            self._lease.hold_all(found.manifest.layers)
        return found.manifest.disk if found else None

    def add(self, key: str, machine: Manifest, disk: LayerChain) -> None:
        """Keep one disk of a machine that was just saved."""
        self._lease.hold_all(disk.layers)
        snapshot = Snapshot(manifest=derive(machine, disk=disk, drives=()), kind="cached")
        with self._catalog.transaction():
            if outdated := self._catalog.snapshots.cached(key):
                self._snapshots.discard(outdated.id)
            self._snapshots.add(snapshot, cache_key=key)
        self._added.add(key)

    @asynccontextmanager
    async def borrow(
        self, mounts: Sequence[CacheMount], *, afresh: bool
    ) -> AsyncIterator[dict[str, LayerChain]]:
        """Yield each mount's disk by its key. With `afresh`, what other builds have left is not used."""
        async with AsyncExitStack() as turns:
            # In one order for all builds, so that none waits for another that waits for it.
            for key in sorted({mount.key for mount in mounts if mount.locked}):
                await turns.enter_async_context(self.lock(key))
            kept = {one.key: self.find(one.key) for one in mounts if not afresh or one.key in self._added}
            yield {mount.key: kept.get(mount.key) or mount.initial for mount in mounts}
