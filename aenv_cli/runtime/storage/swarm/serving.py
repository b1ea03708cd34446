"""Answers a peer's reads, from the cache or from a layer's own file. It never fetches for a peer."""

import threading
import time
from collections import OrderedDict
from contextlib import suppress

from aenv_cli.errors import AenvError
from aenv_cli.overlaybd import Layer
from aenv_cli.overlaybd.compaction import PlainExport
from aenv_cli.registry.layers import LayerStore
from aenv_cli.runtime.storage.cache import Cache
from aenv_cli.runtime.storage.swarm.arrivals import Arrivals
from aenv_cli.runtime.storage.swarm.protocol import HOLD_SECONDS, REGION_BLOCKS, Read, Reply, mask, runs

_OPEN_LAYERS = 64


class BlockServer:
    def __init__(self, layers: LayerStore, cache: Cache, arrivals: Arrivals) -> None:
        self._layers = layers
        self._cache = cache
        self._arrivals = arrivals
        self._lock = threading.Lock()
        self._exports: OrderedDict[str, PlainExport] = OrderedDict()

    def read(self, request: Read) -> tuple[Reply, list[bytes | bytearray]]:
        if request.layer:
            with suppress(AenvError, OSError):
                if (export := self._export(request.layer)).size == request.size:
                    extents = (request.region.extent(run, request.size) for run in runs(request.blocks))
                    return Reply(sent=request.blocks), [export.read_at(*extent) for extent in extents]
        began = time.monotonic()
        pending = self._arrivals.wait(request.region, request.blocks, request.ticket, HOLD_SECONDS)
        held_seconds = time.monotonic() - began
        sent, parts = self._from_cache(request)
        return Reply(sent=sent, pending=pending & ~sent, held_seconds=held_seconds), parts

    def _from_cache(self, request: Read) -> tuple[int, list[bytes | bytearray]]:
        region, sent = request.region, 0
        parts: list[bytes | bytearray] = []
        wanted = (n for n in range(REGION_BLOCKS) if request.blocks >> n & 1)
        for run in runs(sum(1 << n for n in wanted if self._cache.has(region.key, region.first_block + n))):
            offset, length = region.extent(run, request.size)
            if length and self._cache.read_into(region.key, offset, memoryview(part := bytearray(length))):
                sent |= mask(run)
                parts.append(part)
        return sent, parts

    def _export(self, layer: str) -> PlainExport:
        with self._lock:
            export = self._exports.pop(layer, None) or PlainExport(Layer.open(self._layers.path(layer)))
            self._exports[layer] = export
            if len(self._exports) > _OPEN_LAYERS:
                self._exports.popitem(last=False)
            return export

    def sweep(self) -> None:
        """Close the files of deleted layers, which frees their space."""
        with self._lock:
            for layer in [layer for layer in self._exports if not self._layers.is_local(layer)]:
                del self._exports[layer]
