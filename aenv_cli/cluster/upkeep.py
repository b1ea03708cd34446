"""What a node does now and then: checkpoints, and freeing the store."""

import asyncio
import logging
import time

from aenv_cli.cluster.etcd import Etcd
from aenv_cli.cluster.holdings import SHARED, Holdings, root_name
from aenv_cli.cluster.layout import LIBRARY, LOCKS, NODES, Charter
from aenv_cli.cluster.ledger import Ledger
from aenv_cli.cluster.library import SNAPSHOT
from aenv_cli.errors import AenvError, NotFound
from aenv_cli.registry.stores import collect_store, layout
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import now
from aenv_cli.runtime.tasks import in_thread
from aenv_cli.runtime.transfers import NODE_ACCESS

log = logging.getLogger(__name__)

COLLECT_SECONDS = 3600
# A root is written before etcd names it.
_ORPHAN_SECONDS = 24 * 3600
_CHECKPOINTS_AT_ONCE = 4


async def take_checkpoints(node: Node, ledger: Ledger) -> None:
    """Snapshot each running sandbox whose last snapshot is older than the interval, and in the store."""
    turns = asyncio.Semaphore(_CHECKPOINTS_AT_ONCE)

    async def checkpoint(sandbox_id: str) -> None:
        async with turns:
            try:
                sandbox = node.sandboxes.find(sandbox_id)
                last = max(sandbox.started_at, node.snapshots.get(sandbox.snapshot_id).manifest.created)
                is_due = (now() - last).total_seconds() >= node.settings.checkpoint_seconds
                if is_due and sandbox.state == "running" and not ledger.is_uploading(sandbox_id):
                    await node.sandboxes.checkpoint(sandbox_id)
            except NotFound:
                pass
            except AenvError as error:
                log.warning("cannot take a checkpoint: %s", error, extra={"sandbox": sandbox_id})

    await asyncio.gather(*map(checkpoint, list(node.fleet.instances)))


async def collect(etcd: Etcd, charter: Charter, holdings: Holdings) -> None:
    """Delete the roots of removed nodes and snapshots, then the unused blobs. One node does, once an hour."""
    key = f"{LOCKS}collect"
    if await etcd.get(key):
        return
    if not await etcd.commit(
        [etcd.put(key, "", await etcd.grant(COLLECT_SECONDS))], only_if=[etcd.is_at(key, 0)]
    ):
        return
    prefix = layout.SNAPSHOTS + root_name(charter, "", "").removesuffix("-")
    roots = await in_thread(lambda _: holdings.store.entries(prefix))
    ranges = (etcd.under(folder) | {"keys_only": True} for folder in (NODES, LIBRARY + SNAPSHOT))
    known = {item.key for items in await etcd.read_all(*ranges) for item in items}
    for root in roots:
        holder, _, snapshot_id = root.key.removeprefix(prefix).removesuffix(".json").partition("-")
        is_needed = (LIBRARY + SNAPSHOT + snapshot_id if holder == SHARED else NODES + holder) in known
        if not is_needed and time.time() - root.modified > _ORPHAN_SECONDS:
            await holdings.delete(root_name(charter, holder, snapshot_id))
    freed = await in_thread(lambda _: collect_store(charter.store, NODE_ACCESS))
    log.info("freed %d objects and %d bytes of the store", freed.objects, freed.bytes)
