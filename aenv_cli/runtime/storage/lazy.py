"""A blob that is fetched as it is read."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from aenv_cli.overlaybd import Layer
from aenv_cli.overlaybd.index import merge_ranges
from aenv_cli.runtime.storage.block import check_may_wait
from aenv_cli.runtime.storage.cache import BLOCK, Cache
from aenv_cli.runtime.storage.waits import Wait

MAX_FETCH_BYTES = 4 << 20
# A reader that has gone on in sequence for this long is read ahead of, by as much as it has read.
READAHEAD_AFTER_BYTES = 256 << 10
# Fetching this much that nobody asked for costs less than one more request.
MAX_GAP_BYTES = 2 * BLOCK
_MAX_STREAKS = 64

# Takes an offset and a length.
Fetch = Callable[[int, int], bytes]


@dataclass
class _Flight:
    blocks: range
    data: Future[bytes] = field(default_factory=Future)


class LazyBlob:
    """A `BlobSource` whose concurrent readers share each fetch. `fetch` returns verified bytes."""

    def __init__(self, layer: str, key: str, size: int, fetch: Fetch, cache: Cache) -> None:
        self._layer = layer
        self.key = key
        self.size = size
        # A local layer with the same bytes, once there is one. The store is not needed from then on.
        self.local: Layer | None = None
        self._fetch = fetch
        self._cache = cache
        self._lock = threading.Lock()
        self._flights: dict[int, _Flight] = {}
        # How many blocks in sequence led up to each block at which a recent fetch stopped.
        self._streaks: dict[int, int] = {}

    def read_at(self, offset: int, length: int) -> bytes:
        buffer = bytearray(max(0, min(length, self.size - offset)))
        if buffer:
            self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def read_cached(self, offset: int, length: int) -> bytes | None:
        if not self._cache.has(self.key, offset // BLOCK):
            return None
        buffer = bytearray(length)
        return bytes(buffer) if self._cache.read_into(self.key, offset, memoryview(buffer)) else None

    def read_into(self, offset: int, view: memoryview) -> None:
        if self.local:
            self.local.read_data(offset, view)
        elif not self._cache.read_into(self.key, offset, view):
            check_may_wait()
            with Wait(self._layer) as wait:
                self._read_missing(offset, view, wait)

    def _read_missing(self, offset: int, view: memoryview, wait: Wait) -> None:
        stop = -(-(offset + len(view)) // BLOCK)
        while len(view):
            block, skip = divmod(offset, BLOCK)
            done = min(len(view), BLOCK - skip)
            if not self._cache.read_into(self.key, offset, view[:done]):
                flight = self._bring(block, stop, read_ahead=True)
                if not flight or (fetched := wait.result(flight.data)) is None:
                    continue
                # Taken from the fetch itself, because the cache may have had no room.
                data = memoryview(fetched)[offset - flight.blocks.start * BLOCK :]
                done = min(len(view), len(data))
                view[:done] = data[:done]
            offset, view = offset + done, view[done:]

    def plan(self, ranges: Iterable[tuple[int, int]]) -> list[range]:
        """Return runs of blocks, one request each, that hold what the cache lacks of `ranges`."""
        blocks = {n for start, size in ranges for n in range(start // BLOCK, -(-(start + size) // BLOCK))}
        missing = [(block, 1) for block in blocks if not self._cache.has(self.key, block)]
        most = MAX_FETCH_BYTES // BLOCK
        return [
            range(start, min(start + most, first + count))
            for first, count in merge_ranges(missing, MAX_GAP_BYTES // BLOCK)
            for start in range(first, first + count, most)
        ]

    def load(self, blocks: range) -> None:
        block = blocks.start
        while block < blocks.stop:
            if flight := self._bring(block, blocks.stop, read_ahead=False):
                flight.data.result()
            block = flight.blocks.stop if flight else block + 1

    def _bring(self, first: int, stop: int, *, read_ahead: bool) -> _Flight | None:
        """Join the fetch of block `first`, or make one that goes on toward `stop`. None if it is cached."""
        with self._lock:
            if flight := self._flights.get(first):
                return flight
            if self._cache.has(self.key, first):
                return None
            streak = self._streaks.pop(first, 0)
            if read_ahead and streak * BLOCK >= READAHEAD_AFTER_BYTES:
                stop += min(streak, self._cache.limit // 16 // BLOCK)
            flight = _Flight(self._missing_run(first, stop))
            self._flights.update(dict.fromkeys(flight.blocks, flight))
            self._streaks[flight.blocks.stop] = streak + len(flight.blocks)
            if len(self._streaks) > _MAX_STREAKS:
                del self._streaks[next(iter(self._streaks))]
        try:
            threading.Thread(target=self._fly, args=(flight,), name="fetch", daemon=True).start()
        except RuntimeError:  # The host has no thread to spare.
            self._fly(flight)
        return flight

    def _fly(self, flight: _Flight) -> None:
        try:
            start = flight.blocks.start * BLOCK
            data = self._fetch(start, min(flight.blocks.stop * BLOCK, self.size) - start)
            self._cache.put(self.key, flight.blocks.start, data)
            finish = partial(flight.data.set_result, data)
        except BaseException as error:
            finish = partial(flight.data.set_exception, error)
        # In this order, so that a reader who tries again does not join the failure.
        with self._lock:
            for block in flight.blocks:
                del self._flights[block]
        finish()

    def _missing_run(self, first: int, stop: int) -> range:
        last = first
        for block in range(first + 1, min(stop, first + MAX_FETCH_BYTES // BLOCK, -(-self.size // BLOCK))):
            if block in self._flights or (block - last - 1) * BLOCK > MAX_GAP_BYTES:
                break
            if not self._cache.has(self.key, block):
                last = block
        return range(first, last + 1)
