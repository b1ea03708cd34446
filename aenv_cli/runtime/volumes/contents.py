"""A block volume's content, which is the disk of an internal snapshot."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aenv_cli.errors import CorruptData
from aenv_cli.registry.manifest import LayerChain, Manifest
from aenv_cli.registry.progress import no_progress
from aenv_cli.runtime.catalog.volumes import Claim, Volume
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.machine.drives import VOLUME_DRIVE_BYTES
from aenv_cli.runtime.records import Snapshot, new_id, now
from aenv_cli.runtime.snapshot.compaction import Compactor
from aenv_cli.runtime.volumes.directory import Directory

# Marks the snapshots whose layers may be merged though this node has to fetch them for that.
_SOURCE = "volume"


class Contents:
    """What these methods have stored survives a power cut once they return."""

    def __init__(self, core: Core, directory: Directory, compactor: Compactor, *, in_cluster: bool) -> None:
        self._compactor = compactor
        self._in_cluster = in_cluster
        self._catalog = core.catalog
        self._snapshots = core.snapshots
        self._directory = directory

    @asynccontextmanager
    async def of(self, volume: Volume) -> AsyncIterator[Snapshot]:
        """Yield the content as it was last saved. A writer's drive may be newer."""
        if not volume.snapshot_id:
            raise CorruptData(
                f"volume {volume.label} was lost with sandbox {volume.made_for}, which had its only copy",
                hint=f"`aenv volume rm {volume.label}` removes it",
            )
        with self._snapshots.pinning(volume.snapshot_id):
            await self._directory.fetch(volume)
            yield self._snapshots.get(volume.snapshot_id)

    async def add(self, volume: Volume, disk: LayerChain, claim: Claim | None = None) -> Volume:
        """The caller holds the disk's layers."""
        async with self._stored(disk) as snapshot_id:
            await self._directory.add(volume := volume.but(snapshot_id=snapshot_id), claim)
        return volume

    async def replace(self, before: Volume, after: Volume, disk: LayerChain | None) -> bool:
        """Like the directory's `replace`, with new content unless `disk` is None."""
        known = self._catalog.snapshots.get(before.snapshot_id)
        if disk is None or (known and known.manifest.disk == disk):
            return await self._directory.replace(before, after)
        async with self._stored(disk) as snapshot_id:
            return await self._directory.replace(before, after.but(snapshot_id=snapshot_id))

    @asynccontextmanager
    async def _stored(self, disk: LayerChain) -> AsyncIterator[str]:
        """No record names the snapshot before its layers are flushed, so none has to fall back."""
        drive = LayerChain(size=VOLUME_DRIVE_BYTES, layers=disk.layers)
        manifest = Manifest(id=new_id(), created=now(), cpus=1, memory_mb=128, disk=drive)
        with self._snapshots.pinning(manifest.id):
            self._snapshots.add(Snapshot(manifest=manifest, kind="internal", source=_SOURCE))
            await self._snapshots.flush()
            if self._in_cluster:  # There the earlier layers are in the store only, and would pile up.
                await self._compactor.before_push(manifest.id, _SOURCE, no_progress)
            yield manifest.id
            await self._snapshots.flush()
