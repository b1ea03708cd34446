"""How much of a run of layers is worth merging, and writing the layer that replaces it."""

import itertools
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from aenv_cli.files import sync_path
from aenv_cli.overlaybd import Chain, Layer, compact
from aenv_cli.registry.checksums import record_checksum
from aenv_cli.registry.layers import LayerStore, Lease
from aenv_cli.registry.manifest import LayerChain, Run
from aenv_cli.registry.progress import Progress, Step
from aenv_cli.registry.remote import Remotes
from aenv_cli.registry.stores import download_layer
from aenv_cli.registry.transfer import PARALLEL_REQUESTS, Transfer

# A run is merged when it is this deep, or when a third of it, and at least this much, is overwritten data.
DEPTH = 8
WASTE_BYTES = 16 << 20
# Merging layers that a store has costs an upload, so those may lie deeper.
STORED_DEPTH = 32


def choose_top(sizes: Sequence[int], live: int) -> int:
    """Return how many layers from the top of a run to merge, given their sizes and the live bytes of all."""
    if sum(sizes) - live > max(WASTE_BYTES, live // 2):
        return len(sizes)
    if len(sizes) < DEPTH:
        return 0
    # Leaving a layer that dwarfs those above it alone means that a byte is rewritten only log(n) times.
    count = len(sizes)
    while count > 2 and sizes[-count] > 2 * sum(sizes[1 - count :]):
        count -= 1
    return count


def choose_stored_top(sizes: Sequence[int], live: Sequence[int]) -> int:
    """The same for layers that a store has, given each one's live bytes. The result is uploaded again."""
    # Each top part's dead and live bytes. A bottom that is still mostly live stays shared.
    dead = itertools.accumulate(size - held for size, held in zip(sizes[::-1], live[::-1], strict=True))
    tops = enumerate(zip(dead, itertools.accumulate(live[::-1]), strict=True), 1)
    gains = [
        (waste - held // 2, count) for count, (waste, held) in tops if waste > max(WASTE_BYTES, held // 2)
    ]
    if gains:
        return max(gains)[1]
    return choose_top(sizes, sum(sizes)) if len(sizes) >= STORED_DEPTH else 0


class Merger:
    def __init__(self, layers: LayerStore, remotes: Remotes, *, skips_stored: bool) -> None:
        self._layers = layers
        self._remotes = remotes
        self._skips_stored = skips_stored

    def merge(self, chain: LayerChain, run: Run, merged: str, lease: Lease, report: Progress) -> Run:
        """Write the layer `merged`, durably, and return the top of `run` that it stands for, if any."""
        sizes, live = self._measure(run)
        count = self._choose(run, sizes, live)
        if count < 2:
            return ()
        top = run[-count:]
        absent = {
            layer: size for layer, size in zip(top, sizes[-count:], strict=True) if self._is_remote(layer)
        }
        # A merge must never take the room that guests need for their writes.
        needed = 2 * sum(live[-count:]) + 2 * sum(absent.values())
        if shutil.disk_usage(self._layers.root).free < needed:
            return ()
        for layer in absent:
            download_layer(layer, lease, remotes=self._remotes, progress=report)
        start, path = chain.layers.index(top[0]), self._layers.path(merged)
        below = chain.layers[start - 1] if start else ""
        go_on = partial(Transfer(report).counter("layers", "merging"), 1)
        with ExitStack() as stack:
            layers = [stack.enter_context(Layer.open(self._layers.path(layer))) for layer in top]
            compact(layers, path, uuid=merged, parent_uuid=below, drop_zeros=not start, on_progress=go_on)
        record_checksum(path)
        sync_path(path)
        sync_path(path.parent)
        report(Step("layers", "merged", 1, 1))
        return top

    def _choose(self, run: Run, sizes: list[int], live: list[int]) -> int:
        def is_own(layer: str) -> bool:
            return not (self._layers.copies(layer) if self._skips_stored else self._is_remote(layer))

        own = len(list(itertools.takewhile(is_own, run[::-1])))
        of_own = choose_top(sizes[-own:], sum(live[-own:])) if own else 0
        return of_own if own == len(run) else max(of_own, choose_stored_top(sizes, live))

    def _measure(self, run: Run) -> tuple[list[int], list[int]]:
        """Return the bytes of each layer, and those of them that no layer above it covers."""
        with ExitStack() as stack:

            def open_layer(layer: str) -> Layer:
                if self._is_remote(layer) and (copies := self._layers.copies(layer)):
                    return Layer(self._remotes.open(copies[0]), name=layer)
                return stack.enter_context(Layer.open(self._layers.path(layer)))

            workers = PARALLEL_REQUESTS if any(map(self._is_remote, run)) else 1
            layers = Transfer().map(open_layer, run, workers)
            index = Chain(layers).index
            live = np.bincount(index.tags, index.lengths, minlength=len(run)).astype(int).tolist()
            return [layer.data_bytes for layer in layers], live

    def _is_remote(self, layer: str) -> bool:
        return not self._layers.is_local(layer)
