"""Giving up local copies when the disk runs short. Only what can be fetched or made again ever goes."""

import asyncio
import json
import logging
import shutil
import time
from contextlib import suppress
from datetime import datetime

from aenv_cli.errors import AenvError, NotFound
from aenv_cli.registry.stores import delete_snapshot
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.records import Sandbox, Snapshot, new_id
from aenv_cli.runtime.snapshot.compaction import Compactor
from aenv_cli.runtime.snapshot.transfers import NODE_ACCESS
from aenv_cli.runtime.tasks import in_background, step
from aenv_cli.runtime.templates import Templates
from aenv_cli.runtime.tenancy import Projects

log = logging.getLogger(__name__)

CHECK_SECONDS = 2
# While the disk stays short, the catalog is searched no more often than this.
SEARCH_SECONDS = 15
# Followed by a snapshot's URL in the store; the value lists the layers that it keeps there for this node.
_OFFLOADED = "offloaded:"


class Eviction:
    def __init__(
        self,
        core: Core,
        compactor: Compactor,
        templates: Templates,
        projects: Projects,
        *,
        evicts_templates: bool,
    ) -> None:
        self._core = core
        self._home = core.home
        self._settings = core.settings
        self._catalog = core.catalog
        self._layers = core.layers
        self._compactor = compactor
        self._templates = templates
        self._projects = projects
        self._evicts_templates = evicts_templates
        self._last_started: dict[str, datetime] = {}
        self._making_room = asyncio.Lock()
        self._watcher: asyncio.Task[object] | None = None
        core.records.on_change.add(self._note_use)

    def start(self) -> None:
        self._watcher = in_background(self._watch(), "watch the free disk space")

    def _note_use(self, sandbox_id: str, sandbox: Sandbox | None) -> None:
        if sandbox and sandbox.snapshot_id == sandbox.template_id:
            self._last_started[sandbox.template_id] = sandbox.started_at

    def _shortfall(self) -> int:
        return max(0, (self._settings.disk_reserve_mb << 20) - shutil.disk_usage(self._home.root).free)

    async def _watch(self) -> None:
        next_search = 0.0
        while self._settings.disk_reserve_mb:
            await asyncio.sleep(CHECK_SECONDS)
            try:
                with step("free disk space"):
                    if time.monotonic() < next_search:
                        await self._shrink_cache()
                    elif self._shortfall():
                        next_search = time.monotonic() + SEARCH_SECONDS
                        await self.make_room()
            except AenvError as error:
                log.warning("%s", error)

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])

    async def make_room(self) -> None:
        """Free what is cheapest to get back first, until the reserve is there."""
        async with self._making_room:
            await self._shrink_cache()
            templates = sorted(self._catalog.snapshots.newest_first(["template"]), key=self._last_use)
            # The newest is about to be used, and evicting it would only have it pulled again.
            for listed in templates[:-1] if self._evicts_templates else ():
                template = self._shortfall() and self._catalog.snapshots.get(listed.id)
                if template and self._is_unused(template) and self._templates.evict(template):
                    log.info("evicted template %s, which its next use pulls again", template.label)
                    await self._core.durability.flush()
                    await self._close_deleted_files()
            if self._settings.store and self._shortfall():
                await self._core.durability.flush()
                await self._compactor.settle()  # Once they are in the store, layers keep their dead data.
                paused = self._catalog.sandboxes.by_start(["paused"], newest_first=False)
                for sandbox_id in [sandbox.id for sandbox in paused]:
                    if self._shortfall():
                        await self._offload(sandbox_id)

    async def _shrink_cache(self) -> None:
        if self._shortfall() and self._home.cache.exists():
            # With room to spare, or the next fetch would make the disk short again.
            slack = (self._settings.disk_reserve_mb << 20) // 4
            await (await self._core.supervisor.services()).storage.shrink_cache(self._shortfall() + slack)

    async def _close_deleted_files(self) -> None:
        """Until the storage process has, their space is not free, and more would be evicted than needed."""
        await (await self._core.supervisor.services()).storage.prune_cache()

    def _last_use(self, template: Snapshot) -> datetime:
        return self._last_started.get(template.id, template.manifest.created)

    def _is_unused(self, template: Snapshot) -> bool:
        if self._projects.shares(template):  # A project could not have it pulled again.
            return False
        chains, frozen = self._catalog.chains, template.manifest.frozen
        has_descendants = frozen is None or len(chains.users(frozen.memory.layers[-1], up_to=2)) > 1
        return not has_descendants and not self._catalog.sandboxes.based_on(template.id)

    async def _offload(self, sandbox_id: str) -> None:
        sandbox, table = self._catalog.sandboxes.get(sandbox_id), self._catalog.snapshots
        if not (snapshot := sandbox and sandbox.state == "paused" and table.get(sandbox.snapshot_id)):
            return
        in_use = {layer for instance in self._core.running.values() for layer in instance.manifest.layers}
        own = {
            layer
            for layer in snapshot.manifest.layers
            if self._layers.is_local(layer) and layer not in in_use and not table.template_has(layer)
        }
        if not own:
            return
        # A name is written once: replacing it could free blobs that are some layer's only copy.
        url = f"{self._settings.store.rstrip('/')}/paused-{sandbox_id}-{new_id()}"
        await self._core.transfers.push(snapshot, url, NODE_ACCESS)
        with self._catalog.transaction():
            self._catalog.set_meta(_OFFLOADED + url, json.dumps(sorted(own)))
        await asyncio.to_thread(self._layers.empty_trash, self._layers.drop_local_files(own))
        log.info("moved to %s", url, extra={"sandbox": sandbox_id})
        await self._close_deleted_files()

    async def release_offloaded(self) -> None:
        """Remove from the store the paused sandboxes that no layer here counts on any more."""
        async with self._making_room:
            for url, layers in self._catalog.meta_under(_OFFLOADED).items():
                if not any(map(self._is_only_remote, json.loads(layers))):
                    with suppress(NotFound):
                        await asyncio.to_thread(delete_snapshot, url, NODE_ACCESS)
                    self._catalog.delete_meta(_OFFLOADED + url)

    def _is_only_remote(self, layer: str) -> bool:
        return self._layers.has(layer) and not self._layers.is_local(layer)
