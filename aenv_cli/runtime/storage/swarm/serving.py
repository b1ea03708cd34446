"""Answers a peer's reads, from the cache or from a layer's own file. It never fetches for a peer."""

import threading
import time
from collections import OrderedDict
from contextlib import suppress

from aenv_cli.errors import AenvError
from aenv_cli.overlaybd import Layer
from aenv_cli.overlaybd.compaction import PlainExport
from aenv_cli.overlaybd.source import Bytes
from aenv_cli.registry.layers import LayerStore
from aenv_cli.runtime.storage.cache import BLOCK, Cache
from aenv_cli.runtime.storage.swarm.arrivals import Arrivals
from aenv_cli.runtime.storage.swarm.pace import Pace
from aenv_cli.runtime.storage.swarm.protocol import EXTRA_BLOCKS, HOLD_SECONDS, Read, Reply, mask, runs

BYTES_PER_SECOND = 250 << 20
_OPEN_LAYERS = 64


def _nearest(blocks: int, to: int) -> int:
    numbers = sorted((n for run in runs(blocks) for n in run), key=lambda n: abs(n - to))
    return sum(1 << n for n in numbers[:EXTRA_BLOCKS])


class BlockServer:
    def __init__(self, layers: LayerStore, cache: Cache, arrivals: Arrivals) -> None:
        self._layers = layers
        self._cache = cache
        self._arrivals = arrivals
        self._pace = Pace(BYTES_PER_SECOND)
        self._lock = threading.Lock()
        self._exports: OrderedDict[str, PlainExport] = OrderedDict()

    def read(self, request: Read) -> tuple[Reply, list[Bytes]]:
        began, region = time.monotonic(), request.region
        if export := self._export_for(request):
            offered, pending = request.blocks, 0
        else:
            pending = self._arrivals.wait(region, request.blocks, request.ticket, HOLD_SECONDS)
            if offered := region.cached(self._cache, request.blocks):
                offered |= _nearest(region.cached(self._cache, request.welcome), offered.bit_length())
        # Before any data is read, so that a crowd's answers never lie in memory together.
        if (delay := self._pace.reserve(offered.bit_count() * BLOCK)) is None:
            return Reply(is_busy=True), []
        time.sleep(delay)
        held_seconds, sent, parts = time.monotonic() - began, 0, []
        for run in runs(offered):
            if part := self._read(export, region.key, *region.extent(run, request.size)):
                sent |= mask(run)
                parts.append(part)
        return Reply(sent=sent, pending=pending & ~sent, held_seconds=held_seconds), parts

    def _read(self, export: PlainExport | None, key: str, offset: int, length: int) -> Bytes:
        """Return nothing if this node no longer has it."""
        if not length:
            return b""
        if export:
            with suppress(AenvError, OSError):
                return export.read_at(offset, length)
        part = bytearray(length)
        return part if self._cache.read_into(key, offset, memoryview(part)) else b""

    def _export_for(self, request: Read) -> PlainExport | None:
        with suppress(AenvError, OSError):
            if request.layer and (export := self._export(request.layer)).size == request.size:
                return export
        return None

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
