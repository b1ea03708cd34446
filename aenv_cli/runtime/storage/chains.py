"""Opens volumes, and remembers their layers and merged indexes."""

import resource
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from aenv_cli.errors import NotFound
from aenv_cli.overlaybd import Chain, FileSource, Layer
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.manifest import Volume

MAX_KEPT_CHAINS = 128
MAX_KEPT_MAPPINGS = 1 << 20
MAX_KEPT_LAYERS = 4096


class Chains:
    """A layer is opened once, and closed when no chain refers to it: a read in flight keeps it open."""

    def __init__(self, store: LayerStore) -> None:
        self.store = store
        self._lock = threading.Lock()
        self._layers: weakref.WeakValueDictionary[str, Layer] = weakref.WeakValueDictionary()
        self._recent: OrderedDict[tuple[str, ...], Chain] = OrderedDict()
        self._max_layers = min(MAX_KEPT_LAYERS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)

    def get(self, volume: Volume, *, base: Chain | None = None) -> Chain:
        """Return a volume's chain. `base` is one that it is known to begin with."""
        ids = volume.layers
        base = base or self._longest_known(ids)
        if base and len(base.layers) == len(ids) and base.size == volume.size:
            return base
        added = ids[len(base.layers) if base else 0 :]
        chain = Chain([self._layer(layer) for layer in added], volume.size, base=base)
        with self._lock:
            self._recent[ids] = chain
            while len(self._recent) > 1 and self._keeps_too_much():
                self._recent.popitem(last=False)
        return chain

    def forget_moved(self) -> set[str]:
        """Let go of the layers whose files were deleted, so that their space is freed. Return their IDs."""
        with self._lock:
            opened = list(self._layers)
        moved = {layer for layer in opened if not self.store.path(layer).exists()}
        with self._lock:
            for layer in moved:
                self._layers.pop(layer, None)
            for ids in [ids for ids in self._recent if not all(map(self._layers.__contains__, ids))]:
                del self._recent[ids]
        return moved

    def _longest_known(self, ids: tuple[str, ...]) -> Chain | None:
        with self._lock:
            if ids not in self._recent:
                ids = max(
                    (known for known in self._recent if known == ids[: len(known)]), key=len, default=()
                )
            if chain := self._recent.get(ids):
                self._recent.move_to_end(ids)
            return chain

    def _keeps_too_much(self) -> bool:
        return (
            len(self._recent) > MAX_KEPT_CHAINS
            or len(self._layers) > self._max_layers
            or sum(len(chain.index) for chain in self._recent.values()) > MAX_KEPT_MAPPINGS
        )

    def _layer(self, layer_id: str) -> Layer:
        if layer := self._layers.get(layer_id):
            return layer
        layer = _open_local(self.store, layer_id)
        with self._lock:
            return self._layers.setdefault(layer_id, layer)


def _open_local(store: LayerStore, layer_id: str) -> Layer:
    with ExitStack() as undo:
        try:
            file = undo.enter_context(FileSource(store.path(layer_id)))
        except NotFound:
            raise NotFound(f"layer {layer_id} is missing", hint="pull its image or snapshot again") from None
        layer = Layer(file, name=layer_id)
        weakref.finalize(layer, undo.pop_all().close)
    return layer


@contextmanager
def open_chain(volume: Volume, *, layers_dir: Path, remotes_dir: Path) -> Iterator[Chain]:
    """Read a volume without the storage process. It blocks: call it in a thread."""
    with ExitStack() as stack:
        store = LayerStore(layers_dir)
        yield Chain(
            [stack.enter_context(Layer.open(store.path(layer))) for layer in volume.layers], volume.size
        )
