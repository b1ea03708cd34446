"""What takes space in a home, and getting it back."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass

from aenv_cli.files import bytes_on_disk
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.maintenance.eviction import Eviction
from aenv_cli.runtime.records import COUNTED_STATES
from aenv_cli.runtime.snapshot.compaction import Compactor
from aenv_cli.runtime.volumes import Volumes

# A layer that several kinds need counts for the first of them.
_KINDS = {
    "template": "templates",
    "snapshot": "snapshots",
    "volume": "block volumes",
    "internal": "sandboxes",
    "cached": "cached boots and build steps",
}


@dataclass(frozen=True)
class Usage:
    what: str
    count: int
    bytes: int


class DiskUsage:
    def __init__(self, core: Core, compactor: Compactor, eviction: Eviction, volumes: Volumes) -> None:
        self._volumes = volumes
        self._folders = volumes.folders
        self._core = core
        self._catalog = core.catalog
        self._layers = core.layers
        self._durability = core.durability
        self._compactor = compactor
        self._eviction = eviction

    async def usage(self) -> list[Usage]:
        """Count each byte of the home's layers and cache once."""
        counts = Counter(self._catalog.snapshots.count_by_kind())
        counts["internal"] = sum(map(self._catalog.sandboxes.count, COUNTED_STATES))
        counts["volume"] = sum(volume.kind == "block" for volume in self._catalog.volumes.all())
        kinds_of: defaultdict[str, set[str]] = defaultdict(set)
        for layer, kind in self._catalog.snapshots.layer_kinds():
            kinds_of[layer].add(kind)

        def measure() -> list[Usage]:
            sizes: Counter[str] = Counter()
            for layer in self._layers.ids():
                first = next((kind for kind in _KINDS if kind in kinds_of[layer]), "internal")
                sizes[first] += bytes_on_disk(self._layers.path(layer))
            sizes["internal"] += bytes_on_disk(self._layers.root / "writable")
            rows = [
                Usage(what, counts[kind], sizes[kind])
                for kind, what in _KINDS.items()
                if kind != "volume" or counts[kind]
            ]
            remote = sum(not self._layers.is_local(layer) for layer in kinds_of if kinds_of[layer])
            return [*rows, Usage("cache of remote layers", remote, bytes_on_disk(self._core.home.cache))]

        folders = Usage("folder volumes", *await self._folders.usage())
        return [*await asyncio.to_thread(measure), *([folders] if folders.count or folders.bytes else [])]

    async def collect(self, *, cached_too: bool = False) -> int:
        """Free what nothing refers to, and return the bytes. `cached_too` adds what can be made again."""
        before = sum(row.bytes for row in await self.usage())
        await self._volumes.prune(expired=True)
        await self._folders.collect()
        await self._core.launcher.clear()
        await asyncio.sleep(0)  # Their leases report on the next turn of the loop.
        table = self._catalog.snapshots
        if cached_too:
            for snapshot in list(table.newest_first(["cached"])):
                self._core.snapshots.discard(snapshot.id)
        self._durability.consider(*table.unused())
        await self._durability.flush()
        # After the first round, which makes the room that the storage process needs to start on a full disk.
        host = await self._core.supervisor.services()
        await self._compactor.consider_all()
        await self._compactor.settle()
        await asyncio.sleep(0)  # The compactor's leases report on the next turn of the loop.
        await self._durability.flush()
        await self._eviction.release_offloaded()
        self._core.transfers.sources.forget_unneeded()
        await host.storage.prune_cache()
        return max(0, before - sum(row.bytes for row in await self.usage()))
