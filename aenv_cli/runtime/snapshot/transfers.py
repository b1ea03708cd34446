"""Snapshots on their way to and from stores and registries."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Literal

from aenv_cli.config import Home
from aenv_cli.errors import AenvError, InvalidInput
from aenv_cli.registry.access import Access
from aenv_cli.registry.images import push_image
from aenv_cli.registry.layers import LayerStore, Lease
from aenv_cli.registry.manifest import Manifest, Prefetch, Ranges
from aenv_cli.registry.progress import Progress, Step, no_progress
from aenv_cli.registry.reference import is_snapshot_url, parse_snapshot
from aenv_cli.registry.remote import Remotes
from aenv_cli.registry.stores import PushResult, download_layer, pull_snapshot, push_snapshot
from aenv_cli.registry.stores.converted import share_boot_reads
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.machine.capture import Capture, capture
from aenv_cli.runtime.machine.clones import clone, record_prefetch
from aenv_cli.runtime.machine.services import GetServices
from aenv_cli.runtime.projects import current_project
from aenv_cli.runtime.records import Snapshot, long_id
from aenv_cli.runtime.snapshot.service import Snapshots
from aenv_cli.runtime.snapshot.sources import Sources
from aenv_cli.runtime.tasks import in_thread, step

log = logging.getLogger(__name__)

# For the store that the node's own settings name, with the node's own environment.
NODE_ACCESS = Access(local_paths=True)
# What a push does about the list of what a start reads. Recording one, where it is missing, runs a clone.
PrefetchMode = Literal["record", "keep", "drop"]


def _with_prefetch(manifest: Manifest, hints: Prefetch | None) -> Manifest:
    frozen = manifest.frozen and manifest.frozen.model_copy(update={"prefetch": hints})
    return manifest.model_copy(update={"frozen": frozen})


class Transfers:
    def __init__(
        self,
        home: Home,
        catalog: Catalog,
        layers: LayerStore,
        snapshots: Snapshots,
        services: GetServices,
    ) -> None:
        self.remotes = Remotes(home.remotes)
        self.sources = Sources(catalog, layers)
        self._catalog = catalog
        self._layers = layers
        self._snapshots = snapshots
        self._services = services

    async def push(
        self,
        snapshot: Snapshot,
        destination: str,
        access: Access,
        progress: Progress = no_progress,
        *,
        prefetch: PrefetchMode = "keep",
        prefetch_cmd: str = "",
        grace_seconds: float = 0,
        holder: str = "",
    ) -> PushResult:
        """Send a snapshot to a store, or its disk to a registry, with a list of what its start reads."""
        if prefetch_cmd and prefetch != "record":
            raise InvalidInput(
                "a push without prefetch takes no prefetch command", hint="leave one of them out"
            )
        to_store = is_snapshot_url(destination)
        if to_store:
            parse_snapshot(destination, access)  # A mistake shows before the slow part.
        else:
            snapshot = await self.synced(snapshot)
        with self._snapshots.pinning(snapshot.id):
            manifest = self._snapshots.get(snapshot.id).manifest
            if prefetch == "drop":
                hints = Prefetch()
            elif to_store and manifest.frozen:
                hints = manifest.frozen.prefetch or Prefetch()
                if prefetch == "record":
                    hints = await self._restore_reads(manifest, prefetch_cmd, progress)
            elif prefetch_cmd:
                hints = await self._record(
                    manifest.model_copy(update={"frozen": None}), prefetch_cmd, progress
                )
            else:
                hints = Prefetch(disk=manifest.boot_reads)
            manifest = self._snapshots.get(snapshot.id).manifest  # Its layers may have been merged.
        if to_store and manifest.frozen:
            manifest = _with_prefetch(manifest, hints if hints != Prefetch() else None)
        else:
            manifest = manifest.model_copy(update={"boot_reads": hints.disk})
        with self._layers.lease() as lease, step(f"push {snapshot.label}"):
            lease.hold_all(manifest.layers)
            push = (
                partial(push_snapshot, grace_seconds=grace_seconds, holder=holder) if to_store else push_image
            )
            send = partial(push, manifest, destination, lease, access, remotes=self.remotes)
            return await in_thread(lambda report: send(progress=report), progress)

    async def _restore_reads(self, manifest: Manifest, command: str, progress: Progress) -> Prefetch:
        """Return the snapshot's list, which is recorded once, and again for each command."""
        if manifest.frozen and manifest.frozen.prefetch and not command:
            return manifest.frozen.prefetch
        try:
            hints = await self._record(manifest, command, progress)
        except AenvError as error:
            if command:
                raise
            # It only makes a start faster, so the push goes on.
            log.warning("cannot record what snapshot %s reads first: %s", manifest.id, error)
            return Prefetch()
        with self._catalog.transaction():
            self._catalog.snapshots.rewrite(_with_prefetch(self._snapshots.get(manifest.id).manifest, hints))
        return hints

    async def _record(self, manifest: Manifest, command: str, progress: Progress) -> Prefetch:
        progress(Step("prefetch", "recording"))
        with self._layers.lease() as lease, step("run a clone"):
            lease.hold_all(manifest.layers)
            hints = await record_prefetch(await self._services(), manifest, command)
        progress(Step("prefetch", "recorded", 1, 1))
        return hints

    async def share_boot_reads(self, image: Manifest, ranges: Ranges) -> None:
        """Tell the hosts that find a converted image in the node's store what its first boot read."""
        store = (await self._services()).settings.store
        if store and not image.boot_reads and self._layers.copies(image.disk.layers[-1]):
            try:
                await in_thread(lambda _: share_boot_reads(store, NODE_ACCESS, image.disk, ranges))
            except AenvError as error:
                log.warning("cannot share what %s reads at its boot: %s", image.image, error)

    async def synced(self, snapshot: Snapshot) -> Snapshot:
        """Return a snapshot with the same files whose disk is whole without the memory, where one can be had.

        One that this makes is transient: hold its layers in a lease at once.
        """
        snapshot.manifest.check_is_one_machine(snapshot.label)
        if snapshot.manifest.disk_synced or snapshot.manifest.frozen is None:
            return snapshot

        def commit(saved: Capture) -> None:
            self._snapshots.add_transient(saved.manifest)

        with step(f"flush a clone of snapshot {snapshot.label}"):
            host = await self._services()
            async with clone(host, self._snapshots.get(snapshot.id).manifest) as instance:
                manifest = await capture(instance, commit, sync=True, memory=False, go_on=False)
        return self._snapshots.get(manifest.id)

    async def pull(
        self, url: str, access: Access, *, eager: bool, progress: Progress = no_progress
    ) -> Snapshot:
        with self._layers.lease() as lease, step(f"pull {url}"):
            fetch = partial(pull_snapshot, url, lease, access, remotes=self.remotes, eager=eager)
            snapshot = self._admit(await in_thread(lambda report: fetch(progress=report), progress), url)
        self.sources.note(url, snapshot)
        await self._snapshots.flush()
        return snapshot

    def _admit(self, manifest: Manifest, url: str) -> Snapshot:
        known = self._catalog.snapshots.get(manifest.id)
        if known and known.project != current_project():  # The operator pulls what a project has pushed.
            return self._admit(manifest.model_copy(update={"id": long_id(manifest.id)[-20:]}), url)
        # An expiry holds where the snapshot was taken. A store keeps it, and so does a home that pulls it.
        manifest = manifest.model_copy(update={"expires_at": known.manifest.expires_at if known else None})
        if known is None:
            return self._snapshots.add(Snapshot(manifest=manifest, kind="snapshot", source=url))
        if self.sources.reads_other_blobs(known.manifest, manifest):
            with self._layers.lease() as lease, self._catalog.transaction():
                lease.hold_all(known.manifest.layers)  # Its end frees those that nothing needs any more.
                self._catalog.snapshots.rewrite(manifest)
        if known.kind not in ("template", "snapshot"):
            self._catalog.snapshots.reveal(manifest.id, "snapshot", url)
        return self._snapshots.get(manifest.id)

    async def download(self, layers: Iterable[str], lease: Lease) -> None:
        """Give a local file to each of these layers that has only a remote copy."""
        for layer in layers:
            if not self._layers.is_local(layer):
                fetch = partial(download_layer, layer, lease, remotes=self.remotes)
                await in_thread(lambda report: fetch(progress=report))  # noqa: B023
