"""What a new block volume begins as: empty, an image, a snapshot's disk, a tar or another volume."""

import hashlib
import struct
import tempfile
from collections.abc import AsyncIterable
from functools import partial
from pathlib import Path

from aenv_cli.errors import CorruptData, InvalidInput
from aenv_cli.registry.access import Access
from aenv_cli.registry.convert import convert_layer, empty_disk, find_converted, grow_disk
from aenv_cli.registry.images import pull_image
from aenv_cli.registry.layers import Lease
from aenv_cli.registry.manifest import LayerChain
from aenv_cli.registry.progress import Progress, Step
from aenv_cli.registry.reference import is_snapshot_url
from aenv_cli.registry.stores import pull_snapshot
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.projects import current_project
from aenv_cli.runtime.snapshot.transfers import NODE_ACCESS
from aenv_cli.runtime.storage import open_chain
from aenv_cli.runtime.tasks import in_thread

# Of ext4's superblock: the count of blocks, their size as a shift of 1024, and the magic number.
_SUPERBLOCK_AT, _SUPERBLOCK, _EXT4 = 1024, struct.Struct("<4xI16xI28xH"), 0xEF53


class Sources:
    """Each method leaves the disk's layers held by `lease`."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._transfers = core.transfers

    async def empty(self, size: int, lease: Lease) -> LayerChain:
        project = current_project()
        return await in_thread(lambda _: empty_disk(lease, size, project))

    async def image(
        self, source: str, size: int, lease: Lease, access: Access, progress: Progress, *, eager: bool
    ) -> LayerChain:
        """Only an image that has to be converted gets `size`. Any other has a size of its own."""
        remotes = self._transfers.remotes
        if is_snapshot_url(source):
            pull = partial(pull_snapshot, source, lease, access, remotes=remotes)
            disk = (await in_thread(lambda report: pull(progress=report), progress)).disk
        elif snapshot := self._core.snapshots.exactly(source):
            disk = (await self._transfers.synced(snapshot)).manifest.disk
        else:
            convert = partial(
                pull_image,
                source,
                lease,
                access,
                disk_size=size,
                remotes=remotes,
                store=self._core.settings.store,
                store_access=NODE_ACCESS,
            )
            disk = (await in_thread(lambda report: convert(progress=report), progress)).disk
        lease.hold_all(disk.layers)
        if eager:
            await self._transfers.download(disk.layers, lease)
        return disk

    async def tar(
        self, chunks: AsyncIterable[bytes], size: int, lease: Lease, progress: Progress
    ) -> LayerChain:
        # The next node removes a file of this name that a killed one has left.
        with tempfile.NamedTemporaryFile(prefix=".volume-", dir=lease.layers.root) as file:
            digest = hashlib.sha256()

            def take(chunk: bytes, _: Progress) -> None:
                digest.update(chunk)
                file.write(chunk)

            async for chunk in chunks:
                if file.tell() + len(chunk) > size:
                    raise InvalidInput(
                        f"the files do not fit into a volume of {size >> 20} MiB",
                        hint="give it a larger size",
                    )
                await in_thread(partial(take, chunk))
            file.flush()
            below, diff_id, total = await self.empty(size, lease), f"sha256:{digest.hexdigest()}", file.tell()

            def convert(report: Progress) -> LayerChain:
                def on_bytes(done: int) -> None:
                    report(Step("files", "converting", done, total))

                known = find_converted(lease, below, diff_id)
                return known or convert_layer(lease, below, diff_id, Path(file.name), on_bytes)

            return await in_thread(convert, progress)

    async def size_of(self, disk: LayerChain) -> int:
        """Return the bytes of the file system on a disk, which may be fewer than the disk's."""
        home = self._core.home

        def read(_: Progress) -> bytes:
            with open_chain(disk, layers_dir=home.layers, remotes_dir=home.remotes) as chain:
                return chain.read_at(_SUPERBLOCK_AT, _SUPERBLOCK.size).ljust(_SUPERBLOCK.size)

        blocks, shift, magic = _SUPERBLOCK.unpack(await in_thread(read))
        if magic != _EXT4 or shift > 6:
            raise CorruptData(
                "the volume's source holds no ext4 file system", hint="give an image or a volume"
            )
        return int(blocks * (1024 << shift))

    async def grown(self, disk: LayerChain, old_size: int, size: int, lease: Lease) -> LayerChain:
        await self._transfers.download(disk.layers, lease)
        return await in_thread(
            lambda _: grow_disk(lease, LayerChain(size=old_size, layers=disk.layers), size)
        )
