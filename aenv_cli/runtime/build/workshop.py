"""What one build works with: where its stages begin, the files that it was sent, and its last boot."""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from aenv_cli.architectures import Architecture
from aenv_cli.errors import AenvError, CorruptData, InvalidInput
from aenv_cli.registry.access import Access
from aenv_cli.registry.convert import empty_disk
from aenv_cli.registry.images import read_config
from aenv_cli.registry.manifest import LayerChain, Manifest
from aenv_cli.registry.progress import Progress
from aenv_cli.runtime.boot import agent_digest
from aenv_cli.runtime.build.archive import Archive
from aenv_cli.runtime.build.cache import BuildCache
from aenv_cli.runtime.build.log import BuildLog
from aenv_cli.runtime.build.stage import Stage
from aenv_cli.runtime.build.uploads import Uploads
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.machine.capture import Capture
from aenv_cli.runtime.machine.services import GetServices, HostServices
from aenv_cli.runtime.records import Snapshot, new_id, now
from aenv_cli.runtime.snapshot.service import Snapshots, derive
from aenv_cli.runtime.snapshot.transfers import Transfers
from aenv_cli.runtime.tasks import in_thread
from aenv_cli.runtime.templates import Readiness, Shape, Templates
from aenv_cli.runtime.templates.baking import bake
from aenv_cli.runtime.tenancy import RunningQuota

_LOOK_AHEAD_SECONDS = 15


@dataclass(frozen=True)
class Supplies:
    """The parts of the node that builds use."""

    catalog: Catalog
    snapshots: Snapshots
    services: GetServices
    transfers: Transfers
    templates: Templates
    uploads: Uploads
    quota: RunningQuota
    step_locks: WeakValueDictionary[str, asyncio.Lock] = field(default_factory=WeakValueDictionary)

    async def triggers_of(self, access: Access, source: str, architecture: Architecture) -> Sequence[str]:
        """Look ahead at a base's ONBUILD triggers. If it cannot be had, the build will say why."""
        if known := self.catalog.snapshots.called(source) or self.catalog.snapshots.seen(source):
            return known.manifest.config.on_build
        if source != "scratch" and not self.templates.knows(source):
            with suppress(AenvError, TimeoutError):
                reading = asyncio.to_thread(read_config, source, access, architecture)
                return (await asyncio.wait_for(reading, _LOOK_AHEAD_SECONDS)).on_build
        return ()


class Workshop:
    """All that it hands out lasts until `resources` is closed."""

    def __init__(
        self,
        supplies: Supplies,
        host: HostServices,
        resources: AsyncExitStack,
        log: BuildLog,
        access: Access,
        template_id: str,
    ) -> None:
        self.templates = supplies.templates
        self.log = log
        self.access = access
        self._supplies = supplies
        self._host = host
        self._resources = resources
        self._template_id = template_id
        self._lease = resources.enter_context(host.layers.lease())
        self._cache = BuildCache(supplies.catalog, supplies.snapshots, self._lease, supplies.step_locks)
        self._uploads: dict[str, Archive] = {}

    async def base(self, source: str, shape: Shape, *, pull: bool = True) -> Manifest:
        """Return the disk and the settings of a template that has exactly this name, else of an image."""
        target: Snapshot | str = source
        if self.templates.knows(source) or not pull:
            found = await self.templates.resolve(
                source, self.access, self.log.progress, pull=pull, architecture=shape.architecture
            )
            self.log.say(f"Using template {found.label}, made from {found.manifest.image or 'scratch'}")
            target = await self._supplies.transfers.synced(found)
        elif source == "scratch":
            return await self._scratch(shape)
        elif re.fullmatch("[0-9a-f]*", source):
            target = f"{source}:latest"  # It could be taken for the beginning of an ID.
        base = await self.templates.cold(target, shape, self.access, self.log.progress)
        for warning in base.warnings:
            self.log.say(f"Warning: {warning}")
        self._lease.hold_all(base.manifest.layers)
        return base.manifest.without_volumes()

    async def _scratch(self, shape: Shape) -> Manifest:
        settings, architecture = self._host.settings, shape.architecture or self._host.default_architecture
        return Manifest(
            architecture=architecture,
            id=new_id(),
            created=now(),
            cpus=shape.cpus or self._host.default_cpus(architecture),
            memory_mb=shape.memory_mb or settings.memory_mb,
            init=shape.init,
            disk=await self.empty_disk(shape.disk_mb),
        )

    async def empty_disk(self, size_mb: int = 0) -> LayerChain:
        size = (size_mb or self._host.settings.disk_mb) << 20
        return await in_thread(lambda _: empty_disk(self._lease, size))

    @asynccontextmanager
    async def stage(self, start: Manifest, *, force: bool = False) -> AsyncIterator[Stage]:
        stage = Stage(self._host, self._supplies.quota, self._cache, self.log, start, force=force)
        try:
            yield stage
        finally:
            await stage.stop_machine()

    async def archive(self, fill: Callable[[Archive, Progress], None]) -> Archive:
        """Return a tree of files that `fill` has put together, in a thread."""
        archive = Archive(self._supplies.uploads.folder)
        self._resources.callback(archive.close)
        await in_thread(lambda progress: fill(archive, progress))
        return archive

    async def upload(self, key: str) -> Archive:
        uploads = self._supplies.uploads

        def fill(archive: Archive, progress: Progress) -> None:
            with open(uploads.path(key), "rb") as file:
                archive.add_tar(file, progress)

        if key not in self._uploads:
            if not uploads.has(key):
                raise InvalidInput(f"the files with the hash {key} were never uploaded", hint="build again")
            try:
                self._uploads[key] = await self.archive(fill)
            except CorruptData:
                uploads.discard(key)  # Else no client would send it again.
                raise
        return self._uploads[key]

    async def finish(self, built: Manifest, readiness: Readiness, *, force: bool) -> Snapshot:
        """Boot the disk afresh, so that only what the start command leaves running is in the template."""
        self.log.step = "finalize"
        supplies, manifest = self._supplies, derive(built)
        described = manifest.model_dump_json(exclude={"id", "created"})
        platform, agent = self._host.vmm_for(built.architecture).platform, agent_digest(built.architecture)
        facts = (self._template_id, platform, agent, readiness.port, described)
        key = hashlib.sha256(repr(facts).encode()).hexdigest()
        if not force and (found := supplies.catalog.snapshots.cached(key)):
            self.log.say("CACHED The template is as it was")
            self._resources.enter_context(supplies.snapshots.pinning(found.id))
            return found

        def commit(capture: Capture) -> None:
            snapshot = Snapshot(manifest=capture.manifest, kind="internal", size=capture.size)
            self._resources.enter_context(supplies.snapshots.pinning(snapshot.id))
            with supplies.catalog.transaction():
                supplies.catalog.snapshots.release_key(key)
                supplies.snapshots.add(snapshot, cache_key=key)

        self.log.say("Booting the template" + (", and running its start command" if built.start_cmd else ""))
        async with supplies.quota.admit_temporary(manifest.memory_mb):
            return supplies.snapshots.get((await bake(self._host, manifest, readiness, commit)).id)
