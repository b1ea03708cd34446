"""This node's roots in the store.

A node has a root of its own for each snapshot that it has uploaded or reads lazily. So no node depends on
what another deletes, and the roots of one that died keep its sandboxes until others have taken them over.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from aenv_cli.cluster.schema import ClusterConfig, Stored
from aenv_cli.errors import NotFound
from aenv_cli.registry.manifest import Manifest
from aenv_cli.registry.objects import open_store
from aenv_cli.registry.stores import layout, pull_snapshot
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.records import Snapshot
from aenv_cli.runtime.snapshot.transfers import NODE_ACCESS, PrefetchMode
from aenv_cli.runtime.tasks import in_thread, step

_TRANSFERS = 4
SHARED = "shared"


def root_name(config: ClusterConfig, holder: str, snapshot_id: str) -> str:
    return f"cluster-{config.id}-{holder}-{snapshot_id}"


def volume_root(config: ClusterConfig, snapshot_id: str) -> str:
    """Apart from the others, which an older node deletes if it does not know their holder."""
    return f"volume-{config.id}-{snapshot_id}"


class Roots:
    def __init__(self, core: Core, config: ClusterConfig) -> None:
        self._core = core
        self._config = config
        self.store = open_store(config.store, NODE_ACCESS)
        self._meta = f"cluster:{config.id}:root:"
        # The layers of each root, by snapshot. None are listed for one that may be unfinished.
        self._layers_of: dict[str, list[str]] = {
            snapshot: json.loads(layers) for snapshot, layers in core.catalog.meta_under(self._meta).items()
        }
        self._covered = Counter(layer for layers in self._layers_of.values() for layer in layers)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._uploads, self._downloads = asyncio.Semaphore(_TRANSFERS), asyncio.Semaphore(2 * _TRANSFERS)

    def _lock(self, snapshot_id: str) -> asyncio.Lock:
        return self._locks.setdefault(snapshot_id, asyncio.Lock())

    def _record(self, snapshot_id: str, layers: list[str]) -> None:
        self._core.catalog.set_meta(self._meta + snapshot_id, json.dumps(layers))
        self._covered -= Counter(self._layers_of.get(snapshot_id, ()))
        self._covered.update(layers)
        self._layers_of[snapshot_id] = layers

    def _stored(self, snapshot: Snapshot, holder: str) -> Stored:
        root = root_name(self._config, holder, snapshot.id)
        return Stored(
            id=snapshot.id,
            root=root,
            project=snapshot.project,
            sandbox_id=snapshot.sandbox_id,
            size=snapshot.size,
        )

    async def push(self, snapshot: Snapshot, root: str, *, prefetch: PrefetchMode = "keep") -> None:
        url = f"{self._config.store}/{root}"
        await self._core.transfers.push(
            snapshot, url, NODE_ACCESS, prefetch=prefetch, holder=self._core.node_id
        )

    async def hold(self, snapshot_id: str) -> Stored:
        """Return once the store has a snapshot under a root of this node."""
        with self._core.snapshots.pinning(snapshot_id):
            async with self._lock(snapshot_id):
                stored = self._stored(self._core.snapshots.get(snapshot_id), self._core.node_id)
                key = layout.snapshot_key(stored.root)
                is_whole = bool(self._layers_of.get(snapshot_id))
                if not (is_whole and await in_thread(lambda _: bool(self.store.stat(key)))):
                    async with self._uploads:
                        snapshot = self._core.snapshots.get(snapshot_id)
                        self._record(snapshot_id, self._layers_of.get(snapshot_id, []))
                        await self.push(snapshot, stored.root)
                    self._record(snapshot_id, snapshot.manifest.layers)
                return stored

    def _is_lazy(self, layer: str) -> bool:
        return not self._core.layers.is_local(layer) and self._core.layers.has(layer)

    def _has_one_root(self, layer: str) -> bool:
        return self._covered[layer] == 1 and self._is_lazy(layer)

    async def cover(self, snapshot: Snapshot) -> None:
        """Keep what a snapshot reads from the store alive there, even if its template is removed."""
        if any(not self._covered[layer] and self._is_lazy(layer) for layer in snapshot.manifest.layers):
            await self.hold(snapshot.id)

    async def share(self, snapshot: Snapshot) -> Stored:
        """Upload a template or a user's snapshot under a root that belongs to the cluster."""
        stored = self._stored(snapshot, SHARED)
        with self._core.snapshots.pinning(snapshot.id):
            # Only a template is worth recording what its start reads, but any may bring such a list along.
            await self.push(
                snapshot, stored.root, prefetch="record" if snapshot.kind == "template" else "keep"
            )
        cache_key = self._core.catalog.snapshots.cache_key(snapshot.id)
        return stored.model_copy(
            update={"kind": snapshot.kind, "source": snapshot.source, "cache_key": cache_key}
        )

    async def unshare(self, snapshot_id: str) -> None:
        await self.delete(root_name(self._config, SHARED, snapshot_id))

    async def delete(self, root: str) -> None:
        await in_thread(lambda _: self.store.delete(layout.snapshot_key(root)))

    def _with_prefetch(self, manifest: Manifest, template_id: str) -> Manifest:
        """Borrow the template's list of first reads: the guest's kernel and agent have not moved."""
        template, frozen = (
            self._core.catalog.snapshots.get(template_id or manifest.parent or ""),
            manifest.frozen,
        )
        saved = template.manifest.frozen if template else None
        if not (frozen and saved) or frozen.prefetch or saved.memory.layers[:1] != frozen.memory.layers[:1]:
            return manifest
        return manifest.model_copy(update={"frozen": frozen.model_copy(update={"prefetch": saved.prefetch})})

    async def fetch(self, stored: Stored, template_id: str = "") -> None:
        """Make a snapshot known here, as an internal one, without its data. The caller pins it."""
        core = self._core
        async with self._downloads:
            if core.catalog.snapshots.get(stored.id):
                return
            with core.layers.lease() as lease, step(f"fetch snapshot {stored.id}"):
                url = f"{self._config.store}/{stored.root}"
                pull = partial(pull_snapshot, url, lease, NODE_ACCESS, remotes=core.transfers.remotes)
                manifest = self._with_prefetch(
                    await in_thread(lambda report: pull(progress=report)), template_id
                )
                if not core.catalog.snapshots.get(stored.id):
                    facts = stored.model_dump(include={"project", "sandbox_id", "source", "size"})
                    core.snapshots.add(
                        Snapshot.model_validate({"manifest": manifest, "kind": "internal", **facts})
                    )

    async def sweep(self, is_recorded: Callable[[str], bool]) -> None:
        """Delete the roots that nothing needs. `is_recorded` tells whether etcd may name a snapshot."""
        for snapshot in list(self._core.catalog.snapshots.newest_first(["cached"])):
            with suppress(NotFound):
                await self.cover(snapshot)
        for snapshot_id in list(self._layers_of):
            if self._core.catalog.snapshots.exists(snapshot_id) or self._lock(snapshot_id).locked():
                continue
            if is_recorded(snapshot_id):
                continue
            if layer := next(filter(self._has_one_root, self._layers_of[snapshot_id]), None):
                # A snapshot that shares the layer takes it over, and the next sweep goes on from there.
                for heir in self._core.catalog.chains.users(layer, up_to=1):
                    await self.hold(heir)
            else:
                async with self._lock(snapshot_id):
                    self._record(snapshot_id, [])
                    await self.delete(root_name(self._config, self._core.node_id, snapshot_id))
                    self._core.catalog.delete_meta(self._meta + snapshot_id)
                    del self._layers_of[snapshot_id]
