"""Gets some blocks of one region: from the peers that its tracker names, and the rest from the store."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from aenv_cli.overlaybd.index import merge_ranges
from aenv_cli.overlaybd.source import Bytes
from aenv_cli.registry.block_hashes import hash_blocks
from aenv_cli.runtime.storage.cache import BLOCK
from aenv_cli.runtime.storage.lazy import MAX_GAP_BYTES, Fetch
from aenv_cli.runtime.storage.swarm.arrivals import Arrival
from aenv_cli.runtime.storage.swarm.links import PeerFailed
from aenv_cli.runtime.storage.swarm.protocol import EXTRA_BLOCKS, Locate, Read, Region, mask, runs

if TYPE_CHECKING:
    from aenv_cli.runtime.storage.swarm.service import Swarm

# How many peers in turn are asked for a block.
MAX_TRIES = 3
# How long a read waits for peers that answer, but are still fetching its blocks.
PATIENCE_SECONDS = 10


@dataclass(frozen=True)
class Shared:
    """A blob whose blocks may come from peers."""

    key: str
    size: int
    from_store: Fetch
    # Returns the hashes of a range's blocks, or nothing if they cannot be had.
    hashes: Fetch
    # A node that had this layer's own file, of which the blob is the export.
    holder: str = ""
    layer: str | None = None
    # Whether any block can be checked, so that a peer may add some.
    takes_extras: bool = False


def at_once(jobs: Sequence[Callable[[], object]]) -> None:
    """Return when all have ended. One job, which is the rule, needs no thread."""
    errors, threads = [], []

    def run(job: Callable[[], object]) -> None:
        try:
            job()
        except Exception as error:
            errors.append(error)

    for job in jobs[1:]:
        try:
            (thread := threading.Thread(target=run, args=(job,), name="fetch", daemon=True)).start()
            threads.append(thread)
        except RuntimeError:  # The host has no thread to spare.
            run(job)
    if jobs:
        run(jobs[0])
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


class Download:
    """Fills `view` with the blocks of `run`. Each is cached as it comes, since peers may wait for it."""

    _arrival: Arrival

    def __init__(self, swarm: "Swarm", blob: Shared, region: Region, run: range, view: memoryview) -> None:
        self._swarm = swarm
        self._links = swarm.links
        self._blob = blob
        self._region = region
        self._run = run
        self._view = view
        self._deadline = time.monotonic() + PATIENCE_SECONDS

    def run(self) -> None:
        with self._swarm.arrivals.expect(self._region, mask(self._run)) as self._arrival:
            self._find(mask(self._run))

    def _find(self, blocks: int, tried: tuple[str, ...] = (), lacking: str = "") -> None:
        sources = {}
        if len(tried) < MAX_TRIES:
            request = Locate(
                node=self._links.roster.node,
                region=self._region,
                blocks=blocks,
                ticket=self._arrival.ticket,
                lacking=lacking,
                avoid=tried,
            )
            located = self._swarm.locate(request)
            self._swarm.arrivals.note(self._arrival, ticket=located.ticket)
            sources = located.sources
        jobs = []
        for node, offered in sources.items():
            if share := offered & blocks:
                jobs.append(partial(self._try, node, share, tried))
                blocks &= ~share
        at_once([*jobs, partial(self._from_origin, blocks)] if blocks else jobs)

    def _try(self, node: str, blocks: int, tried: tuple[str, ...]) -> None:
        if not self._can_check(blocks):
            self._from_store(blocks)
            return
        has_no_more = self._from_peer(node, blocks, self._arrival.ticket)
        if missing := blocks & self._arrival.blocks:
            self._find(missing, (*tried, node), lacking=node if has_no_more else "")

    def _from_origin(self, blocks: int) -> None:
        if self._links.may_ask(self._blob.holder) and self._can_check(blocks):
            self._from_peer(self._blob.holder, blocks, ticket=0)
        self._from_store(blocks & self._arrival.blocks)

    def _from_store(self, blocks: int) -> None:
        def fetch(run: range) -> None:
            self._keep(run, self._blob.from_store(*self._extent(run)))

        joined = merge_ranges(((run.start, len(run)) for run in runs(blocks)), MAX_GAP_BYTES // BLOCK)
        at_once([partial(fetch, range(start, start + count)) for start, count in joined])

    def _from_peer(self, node: str, blocks: int, ticket: int) -> bool:
        """Return whether it has sent all that it has of these."""
        blob, layer = self._blob, self._blob.layer if node == self._blob.holder else None
        with suppress(PeerFailed):
            while time.monotonic() < self._deadline:
                welcome = self._welcome()
                request = Read(
                    region=self._region,
                    blocks=blocks,
                    welcome=welcome,
                    size=blob.size,
                    ticket=ticket,
                    layer=layer,
                )
                reply, data = self._links.ask(node, request)
                if reply.sent & ~(blocks | welcome) or not self._accept(reply.sent, data):
                    self._links.rest(node, "it has sent blocks that do not match their hashes")
                    break
                if not (blocks := blocks & reply.pending & ~reply.sent):
                    return True
                if time.monotonic() >= self._deadline:
                    self._links.rest(node, "its own fetch takes too long")
        return False

    def _welcome(self) -> int:
        cache = self._swarm.cache
        # In a small cache, they would push out what was asked for.
        if not self._blob.takes_extras or cache.limit < 16 * EXTRA_BLOCKS * BLOCK:
            return 0
        others = self._swarm.arrivals.unexpected(self._region, self._arrival)
        return others & ~self._region.cached(cache, others)

    def _accept(self, blocks: int, data: memoryview) -> bool:
        for run in runs(blocks):
            offset, length = self._extent(run)
            part, data = data[:length], data[length:]
            if len(part) != length or hash_blocks(part) != self._blob.hashes(offset, length):
                return False
            self._keep(run, part)
            self._swarm.note_received(length)
        return True

    def _keep(self, run: range, data: Bytes) -> None:
        at = (run.start - self._run.start) * BLOCK
        if (start := max(0, at)) < (stop := min(len(self._view), at + len(data))):
            self._view[start:stop] = memoryview(data)[start - at : stop - at]
        self._swarm.cache.put(self._region.key, self._region.first_block + run.start, data)
        self._swarm.arrivals.note(self._arrival, cached=mask(run))

    def _can_check(self, blocks: int) -> bool:
        return all(self._blob.hashes(*self._extent(run)) for run in runs(blocks))

    def _extent(self, run: range) -> tuple[int, int]:
        return self._region.extent(run, self._blob.size)
