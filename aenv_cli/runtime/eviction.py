"""Giving up local copies when the disk runs short. Only what can be fetched or made again ever goes."""

import asyncio
import json
import logging
import shutil
from datetime import datetime

from aenv_cli.config import Home, Settings
from aenv_cli.errors import NotFound
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.stores import delete_snapshot
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.fleet import Fleet
from aenv_cli.runtime.janitor import Janitor
from aenv_cli.runtime.records import Sandbox, Snapshot
from aenv_cli.runtime.tasks import in_background, in_thread
from aenv_cli.runtime.templates import Templates
from aenv_cli.runtime.transfers import NODE_ACCESS, Transfers

log = logging.getLogger(__name__)

# Followed by a snapshot's URL in the store; the value lists the layers that it keeps there for this node.
_OFFLOADED = "offloaded:"


class Eviction:
    def __init__(
        self,
        home: Home,
        settings: Settings,
        catalog: Catalog,
        layers: LayerStore,
        janitor: Janitor,
        fleet: Fleet,
        transfers: Transfers,
        templates: Templates,
    ) -> None:
        self._home = home
        self._settings = settings
        self._catalog = catalog
        self._layers = layers
        self._janitor = janitor
        self._transfers = transfers
        self._templates = templates
        self._last_started: dict[str, datetime] = {}
        self._worker: asyncio.Task[object] | None = None
        fleet.listeners.append(self._note_use)
        janitor.on_settled.append(self._check)

    def _note_use(self, sandbox_id: str, sandbox: Sandbox | None) -> None:
        if sandbox and sandbox.snapshot_id == sandbox.template_id:
            self._last_started[sandbox.template_id] = sandbox.started_at

    def _is_short(self) -> bool:
        return shutil.disk_usage(self._home.root).free < self._settings.disk_reserve_mb << 20

    def _check(self, snapshots: list[str]) -> None:
        if snapshots and (self._worker is None or self._worker.done()) and self._is_short():
            self._worker = in_background(self.make_room(), "free disk space")

    async def close(self) -> None:
        if self._worker:
            self._worker.cancel()
            await asyncio.wait([self._worker])

    async def make_room(self) -> None:
        templates = sorted(self._catalog.snapshots.newest_first(["template"]), key=self._last_use)
        # The newest is about to be used, and evicting it would only have it pulled again.
        for template in templates[:-1]:
            if self._is_short() and self._is_unused(template) and self._templates.evict(template):
                log.info("evicted template %s, which its next use pulls again", template.label)
                await self._janitor.flush()
        if self._settings.store:
            for sandbox in self._catalog.sandboxes.by_start(["paused"], newest_first=False):
                if self._is_short() and (snapshot := self._catalog.snapshots.get(sandbox.snapshot_id)):
                    await self._offload(snapshot)

    def _last_use(self, template: Snapshot) -> datetime:
        return self._last_started.get(template.id, template.manifest.created)

    def _is_unused(self, template: Snapshot) -> bool:
        table, frozen = self._catalog.snapshots, template.manifest.frozen
        has_descendants = frozen is None or table.count_users(frozen.memory.layers[-1]) > 1
        return not has_descendants and not self._catalog.sandboxes.based_on(template.id)

    async def _offload(self, snapshot: Snapshot) -> None:
        own = [
            layer
            for layer in snapshot.manifest.layers
            if self._layers.path(layer).exists() and not self._catalog.snapshots.template_has(layer)
        ]
        if own:
            url = f"{self._settings.store.rstrip('/')}/paused-{snapshot.id}"
            self._catalog.set_meta(_OFFLOADED + url, json.dumps(own))
            await self._transfers.push(snapshot, url, NODE_ACCESS, with_prefetch=False)
            await asyncio.to_thread(self._layers.empty_trash, self._layers.drop_local_files(own))
            log.info("moved to %s", url, extra={"sandbox": snapshot.sandbox_id})

    async def release_offloaded(self) -> None:
        """Remove from the store the paused sandboxes whose layers nothing here needs any more."""
        for url, layers in self._catalog.meta_under(_OFFLOADED).items():
            if not any(map(self._layers.has, json.loads(layers))):
                try:
                    await in_thread(lambda _: delete_snapshot(url, NODE_ACCESS))  # noqa: B023
                except NotFound:
                    log.info("%s was removed already", url)
                self._catalog.delete_meta(_OFFLOADED + url)
