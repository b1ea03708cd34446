"""A migrated sandbox's data follows it from node to node, so that its new owner need not ask the store."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from aenv_cli.cluster.peers import Peers
from aenv_cli.cluster.schema import Member
from aenv_cli.errors import AenvError, NotFound
from aenv_cli.registry.manifest import LayerChain, LayerId, Record
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.tasks import in_background

log = logging.getLogger(__name__)

COPY_SECONDS = 60
# With this many copies under way, a paused sandbox moves without its data.
_MAX_COPIES = 16


class Copy(Record):
    snapshot_id: str
    layers: list[LayerId]


class Handovers:
    """Only speed depends on a copy. The store has all of a sandbox before that changes its owner."""

    def __init__(self, core: Core, peers: Peers) -> None:
        self._core = core
        self._peers = peers
        self._copies: set[asyncio.Task[object]] = set()

    @contextmanager
    def sending(self, member: Member, sandbox_id: str, *, runs: bool) -> Iterator[None]:
        """Unless the block fails, have the new owner copy the sandbox's layers, which stay until then."""
        layers, snapshots = self._core.layers, self._core.catalog.snapshots
        snapshot_id = self._core.records.find(sandbox_id).snapshot_id
        with ExitStack() as held:
            lease = held.enter_context(layers.lease())
            # Before the upload, since a compaction may replace the layers that go to the store.
            lease.hold_all(filter(layers.is_local, self._core.snapshots.get(snapshot_id).manifest.layers))
            # A template may be far larger than what its sandboxes read, and other nodes have that part.
            own = [layer for layer in lease.held if not snapshots.template_has(layer)]
            yield
            if own and (runs or len(self._copies) < _MAX_COPIES):
                sending = self._send(member, Copy(snapshot_id=snapshot_id, layers=own), held.pop_all())
                self._copies.add(copy := in_background(sending, "copy a sandbox's data"))
                copy.add_done_callback(self._copies.discard)

    async def _send(self, member: Member, request: Copy, held: ExitStack) -> None:
        with held:
            try:
                await self._peers.call(member, "copy", request, Record, COPY_SECONDS)
            except AenvError as error:
                log.info("node %s reads snapshot %s on demand: %s", member.id, request.snapshot_id, error)

    async def receive(self, request: Copy) -> Record:
        """Bring what a snapshot reads of these layers into the cache."""
        storage, wanted = (await self._core.supervisor.services()).storage, set(request.layers)
        # The sandbox may have gone on to another snapshot, and an older storage process would ask the store.
        with suppress(NotFound):
            chains = (
                [] if storage.is_outdated else self._core.snapshots.get(request.snapshot_id).manifest.chains
            )
            for chain in reversed(chains):  # The memory first.
                if layers := tuple(layer for layer in chain.layers if layer in wanted):
                    await storage.prefetch(LayerChain(size=chain.size, layers=layers), [(0, chain.size)])
        return Record()

    async def settled(self) -> None:
        if self._copies:
            await asyncio.wait(self._copies)
