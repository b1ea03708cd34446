"""Snapshots on their way to and from stores and registries."""

from collections.abc import Iterable
from functools import partial

from aenv_cli.config import Home
from aenv_cli.registry.access import Access
from aenv_cli.registry.images import push_image
from aenv_cli.registry.layers import LayerStore, Lease
from aenv_cli.registry.manifest import Manifest
from aenv_cli.registry.progress import Progress, no_progress
from aenv_cli.registry.reference import is_snapshot_url
from aenv_cli.registry.remote import Remotes
from aenv_cli.registry.stores import PushResult, download_layer, pull_snapshot, push_snapshot
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.fleet import Fleet
from aenv_cli.runtime.janitor import Janitor
from aenv_cli.runtime.records import Snapshot
from aenv_cli.runtime.snapshots import Snapshots
from aenv_cli.runtime.tasks import in_thread, step

# For the store that the node's own settings name, with the node's own environment.
NODE_ACCESS = Access(local_paths=True)


class Transfers:
    def __init__(
        self,
        home: Home,
        catalog: Catalog,
        layers: LayerStore,
        janitor: Janitor,
        snapshots: Snapshots,
        fleet: Fleet,
    ) -> None:
        self.remotes = Remotes(home.remotes)
        self._catalog = catalog
        self._layers = layers
        self._janitor = janitor
        self._snapshots = snapshots
        self._fleet = fleet

    async def push(
        self, snapshot: Snapshot, destination: str, access: Access, progress: Progress = no_progress
    ) -> PushResult:
        """Send a snapshot to a store, or its disk to a registry."""
        push = push_snapshot if is_snapshot_url(destination) else push_image
        with self._layers.lease() as lease, step(f"push {snapshot.label}"):
            lease.hold_all(snapshot.manifest.layers)
            send = partial(push, snapshot.manifest, destination, lease, access, remotes=self.remotes)
            return await in_thread(lambda report: send(progress=report), progress)

    async def pull(
        self, url: str, access: Access, *, eager: bool, progress: Progress = no_progress
    ) -> Snapshot:
        with self._layers.lease() as lease, step(f"pull {url}"):
            fetch = partial(pull_snapshot, url, lease, access, remotes=self.remotes, eager=eager)
            snapshot = self._admit(await in_thread(lambda report: fetch(progress=report), progress), url)
        await self._janitor.flush()
        return snapshot

    def _admit(self, manifest: Manifest, url: str) -> Snapshot:
        known = self._catalog.snapshots.get(manifest.id)
        if known is None:
            return self._snapshots.add(Snapshot(manifest=manifest, kind="snapshot", source=url))
        if known.kind not in ("template", "snapshot"):
            self._catalog.snapshots.reveal(manifest.id, "snapshot", url)
        return self._snapshots.get(manifest.id)

    async def download(self, layers: Iterable[str], lease: Lease) -> None:
        """Give a local file to each of these layers that has only a remote copy."""
        for layer in layers:
            if not self._layers.path(layer).exists():
                fetch = partial(download_layer, layer, lease, remotes=self.remotes)
                await in_thread(lambda report: fetch(progress=report))  # noqa: B023
