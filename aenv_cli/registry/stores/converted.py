"""Shares converted images through a store, so that one host's work serves all."""

from contextlib import suppress

from aenv_cli.errors import CorruptData
from aenv_cli.registry import oci
from aenv_cli.registry.access import Access
from aenv_cli.registry.manifest import LayerChain, Ranges
from aenv_cli.registry.mover import LayerMover
from aenv_cli.registry.objects import open_store
from aenv_cli.registry.reference import parse_store
from aenv_cli.registry.stores import layout
from aenv_cli.registry.stores.snapshots import adopt, record_copies
from aenv_cli.registry.stores.upload import uploading


def share_boot_reads(url: str, access: Access, disk: LayerChain, ranges: Ranges) -> None:
    store = open_store(parse_store(url, access), access)
    layout.write(store, layout.boot_reads_key(disk), layout.BootReads(ranges=ranges))


class SharedImage:
    """One image at one disk size. Its disk at depth N is the empty file system and its N lowest layers."""

    def __init__(
        self, url: str, access: Access, mover: LayerMover, diff_ids: list[str], disk_size: int
    ) -> None:
        self._store = open_store(parse_store(url, access), access)
        self._access = access
        self._mover = mover
        self._size = disk_size
        # A project has conversions of its own, as it has on each host.
        own = f"-{mover.project}" if mover.project else ""
        self._keys = [layout.image_key(chain_id + own, disk_size) for chain_id in oci.chain_ids(diff_ids)]
        self._found: dict[int, layout.StoredImage | None] = {}
        self._damaged: set[int] = set()

    def deepest(self, at_least: int) -> LayerChain | None:
        """Make known here the deepest disk that the store has, if it is as deep as `at_least`."""
        depths = range(len(self._keys), max(at_least, 1) - 1, -1)
        self._mover.transfer.map(self._read, depths)
        for depth in depths:
            if image := self._read(depth):
                fits = (image.disk.size, len(image.disk.layers)) == (self._size, depth + 1)
                if fits and not adopt(self._store, image, self._access, self._mover):
                    return image.disk
                self._found[depth] = None
                self._damaged.add(depth)
        return None

    def publish(self, disk: LayerChain) -> None:
        with uploading(self._store, disk.layers, self._mover) as upload:

            def commit(depth: int) -> layout.StoredImage | None:
                if self._found.get(depth):
                    return None
                layers = disk.layers[: depth + 1]
                blobs = {layer: upload.blobs[layer] for layer in layers}
                image = layout.StoredImage(disk=LayerChain(size=disk.size, layers=layers), blobs=blobs)
                # The first host wins: others may be reading its layers, which only its document keeps alive.
                return (
                    image
                    if upload.commit(self._keys[depth - 1], image, replace=depth in self._damaged)
                    else None
                )

            written = self._mover.transfer.map(commit, range(len(self._keys), 0, -1))
        if deepest := next(filter(None, written), None):
            record_copies(self._store, deepest, self._access, self._mover)

    def boot_reads(self, disk: LayerChain) -> Ranges:
        with suppress(CorruptData):
            if found := layout.read(self._store, layout.boot_reads_key(disk), layout.BootReads):
                return found.ranges
        return ()

    def _read(self, depth: int) -> layout.StoredImage | None:
        if depth not in self._found:
            self._found[depth] = layout.read(self._store, self._keys[depth - 1], layout.StoredImage)
        return self._found[depth]
