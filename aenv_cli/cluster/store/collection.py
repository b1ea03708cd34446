"""Freeing the cluster's store of what no node and no snapshot needs."""

import logging
import time

from aenv_cli.cluster.etcd import Etcd
from aenv_cli.cluster.schema import LIBRARY, LOCKS, NODES, VOLUMES, ClusterConfig, parse
from aenv_cli.cluster.store.roots import SHARED, Roots, root_name, volume_root
from aenv_cli.cluster.store.snapshots import SNAPSHOT
from aenv_cli.registry.stores import collect_store, layout
from aenv_cli.runtime.snapshot.transfers import NODE_ACCESS
from aenv_cli.runtime.tasks import in_thread
from aenv_cli.runtime.volumes import Volume

log = logging.getLogger(__name__)

COLLECT_SECONDS = 3600
# A root is written before etcd names it.
_ORPHAN_SECONDS = 24 * 3600


async def collect(etcd: Etcd, config: ClusterConfig, roots: Roots, grace_seconds: float) -> None:
    """Delete the roots of removed nodes and snapshots, then the unused blobs. One node does, once an hour."""
    key = f"{LOCKS}collect"
    if await etcd.get(key):
        return
    if not await etcd.commit(
        [etcd.put(key, "", await etcd.grant(COLLECT_SECONDS))], only_if=[etcd.is_at(key, 0)]
    ):
        return
    prefix = layout.SNAPSHOTS + root_name(config, "", "").removesuffix("-")
    stored = await in_thread(lambda _: roots.store.entries(prefix))
    ranges = (etcd.under(folder) | {"keys_only": True} for folder in (NODES, LIBRARY + SNAPSHOT))
    known = {item.key for items in await etcd.read_all(*ranges) for item in items}
    for root in stored:
        holder, _, snapshot_id = root.key.removeprefix(prefix).removesuffix(".json").partition("-")
        is_needed = (LIBRARY + SNAPSHOT + snapshot_id if holder == SHARED else NODES + holder) in known
        if not is_needed and time.time() - root.modified > _ORPHAN_SECONDS:
            await roots.delete(root_name(config, holder, snapshot_id))
    await _delete_orphaned_contents(etcd, config, roots)
    freed = await in_thread(lambda _: collect_store(config.store, NODE_ACCESS, grace_seconds=grace_seconds))
    log.info("freed %d objects and %d bytes of the store", freed.objects, freed.bytes)


async def _delete_orphaned_contents(etcd: Etcd, config: ClusterConfig, roots: Roots) -> None:
    prefix = layout.SNAPSHOTS + volume_root(config, "")
    stored = await in_thread(lambda _: roots.store.entries(prefix))
    needed = {parse(Volume, item).snapshot_id for item in await etcd.read(etcd.under(VOLUMES))}
    for root in stored:
        snapshot_id = root.key.removeprefix(prefix).removesuffix(".json")
        if snapshot_id not in needed and time.time() - root.modified > _ORPHAN_SECONDS:
            await roots.delete(volume_root(config, snapshot_id))
