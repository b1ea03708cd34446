"""From what a user names (an image, a template, a snapshot) to a snapshot that can be started."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pydantic import TypeAdapter

from aenv_cli.architectures import Architecture
from aenv_cli.errors import Forbidden, Incompatible, InvalidInput, LimitExceeded, NotFound, RemoteError
from aenv_cli.registry.access import Access
from aenv_cli.registry.manifest import Drive, LayerChain, Manifest
from aenv_cli.registry.progress import Progress, Step, no_progress
from aenv_cli.registry.reference import ImageRef, default_name, is_snapshot_url, parse_source, spellings
from aenv_cli.runtime.boot import agent_digest
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.coordinator import Coordinator
from aenv_cli.runtime.machine.capture import Capture
from aenv_cli.runtime.machine.drives import VOLUME_DRIVE_BYTES
from aenv_cli.runtime.machine.services import GetServices, HostServices
from aenv_cli.runtime.projects import current_project, qualified
from aenv_cli.runtime.records import Snapshot, SnapshotKind, check_name, is_id
from aenv_cli.runtime.snapshot.service import Snapshots, derive
from aenv_cli.runtime.snapshot.sources import stamp_of
from aenv_cli.runtime.snapshot.transfers import NODE_ACCESS, Transfers
from aenv_cli.runtime.tasks import SharedWork, step
from aenv_cli.runtime.templates.baking import Readiness, bake
from aenv_cli.runtime.templates.builtin import BUILTINS
from aenv_cli.runtime.templates.disks import Disks
from aenv_cli.runtime.templates.platforms import check_platform, names_its_source, variant_name, with_warning
from aenv_cli.runtime.templates.recipes import DRIVE_LIMIT, DriveRequest, Recipe, Shape, recipe_of
from aenv_cli.runtime.tenancy import RunningQuota
from aenv_cli.runtime.vmm import check_restorable

log = logging.getLogger(__name__)

LAST_PULLED = "last_pulled"
_EVICTED = "evicted:"


_RECIPES = TypeAdapter(Recipe)


def last_pulled_key() -> str:
    return LAST_PULLED + (f"~{project}" if (project := current_project()) else "")


class Templates:
    def __init__(
        self,
        catalog: Catalog,
        snapshots: Snapshots,
        transfers: Transfers,
        services: GetServices,
        coordinator: Coordinator,
        quota: RunningQuota,
        default_architecture: Architecture,
    ) -> None:
        self.default_architecture = default_architecture
        self.disks = Disks(transfers, services)
        self._catalog = catalog
        self._snapshots = snapshots
        self._transfers = transfers
        self._sources = transfers.sources
        self._services = services
        self._coordinator = coordinator
        self._quota = quota
        self._work: SharedWork[Snapshot] = SharedWork()

    def settled(self, shape: Shape) -> Shape:
        """Return a shape whose architecture is not left open."""
        return replace(shape, architecture=shape.architecture or self.default_architecture)

    def default_name(self, recipe: Recipe) -> str:
        name, architecture = default_name(recipe.source), recipe.shape.architecture
        if architecture and architecture != self.default_architecture and not is_snapshot_url(recipe.source):
            return variant_name(name, architecture)
        return name

    async def pull(
        self, recipe: Recipe, name: str, access: Access, progress: Progress = no_progress
    ) -> Snapshot:
        """Make a template of an image, or fetch a pushed snapshot. The name exists only once it is ready."""
        if name:
            check_name(name)
        if is_snapshot_url(recipe.source) and (
            replace(recipe.shape, architecture=None) != Shape() or recipe.start_cmd or recipe.ready_cmd
        ):
            raise InvalidInput(
                f"{recipe.source} is a snapshot, whose size and processes are fixed",
                hint="pull it as it is; `aenv start --cold` can boot its disk with another size",
            )
        snapshot = await self._obtain(recipe, access, progress)
        check_platform(snapshot, recipe.shape.architecture)
        with self._catalog.transaction():
            if name:
                self._snapshots.name(snapshot.id, name)
                self.forget_evicted(name)
            self._catalog.set_meta(last_pulled_key(), snapshot.id)
        return self._snapshots.get(snapshot.id)

    async def _obtain(self, recipe: Recipe, access: Access, progress: Progress) -> Snapshot:
        if is_snapshot_url(recipe.source):
            return await self._transfers.pull(recipe.source, access, eager=recipe.eager, progress=progress)
        recipe = replace(recipe, shape=self.settled(recipe.shape))
        # Callers with other credentials must each prove that they may read the image.
        key = (recipe, access.project, access.mirror, access.local_paths, repr(access.logins))
        return await self._work.run(key, partial(self._make_once, recipe, access), progress)

    def look_up(self, target: str, architecture: Architecture | None = None) -> Snapshot | None:
        """Find what a name or an ID stands for on a platform. None leaves it to the source of that name."""
        table, wanted = self._catalog.snapshots, architecture or self.default_architecture
        found = table.find(target)
        if found and found.manifest.architecture == wanted:
            return found
        variant = table.named(variant_name(target, wanted)) if architecture or target in BUILTINS else None
        if variant and variant.manifest.architecture == wanted:
            return variant
        if not found or names_its_source(target, found, is_explicit=bool(architecture)):
            return None
        check_platform(found, architecture)
        return with_warning(found, self.default_architecture)

    async def resolve(
        self,
        target: str,
        access: Access,
        progress: Progress = no_progress,
        *,
        pull: bool,
        architecture: Architecture | None = None,
    ) -> Snapshot:
        """Find a template or a snapshot. One that is absent is made if it is built in, or with `pull`."""
        if not target:
            last = self._catalog.snapshots.find(self._catalog.get_meta(last_pulled_key()) or "")
            fits = last and architecture in (None, last.manifest.architecture)
            target = last.id if last and fits else "tiny"
        if found := self.look_up(target, architecture):
            return found
        snapshot = await self._bring(
            target, architecture or self.default_architecture, access, progress, pull
        )
        check_platform(snapshot, architecture)
        return snapshot if architecture else with_warning(snapshot, self.default_architecture)

    async def _bring(
        self, target: str, architecture: Architecture, access: Access, progress: Progress, pull: bool
    ) -> Snapshot:
        if copy := self._sources.local_copy(target, architecture):
            return await self._follow(target, copy, access, progress)
        if evicted := self._evicted(target) or self._evicted(variant_name(target, architecture)):
            return await self.pull(_RECIPES.validate_json(evicted[1]), evicted[0], access, progress)
        # The ID of a removed snapshot must not fetch a stranger's image of that name.
        if target not in BUILTINS and (not pull or is_id(target)):
            return self._snapshots.find(target)
        wanted = None if is_snapshot_url(target) else architecture
        try:
            snapshot = await self._obtain(Recipe(target, Shape(architecture=wanted)), access, progress)
        except NotFound as error:
            raise NotFound(f"no template or snapshot {target!r}, and {error}", hint=error.hint) from None
        if target in BUILTINS:
            holder = self._catalog.snapshots.named(target) or snapshot
            is_plain = architecture == self.default_architecture == holder.manifest.architecture
            self._snapshots.name(snapshot.id, target if is_plain else variant_name(target, architecture))
        return self._snapshots.get(snapshot.id)

    async def _follow(self, source: str, copy: Snapshot, access: Access, progress: Progress) -> Snapshot:
        """Return what a source stands for now, or with a warning the local copy if that cannot be learnt."""
        try:
            has_moved = await self._sources.has_moved(source, copy, access)
        except (RemoteError, NotFound, Forbidden) as error:
            made = f"{copy.manifest.created:%Y-%m-%d %H:%M:%S %Z}"
            warning = (
                f"using the local copy of {source} ({copy.id}, made {made}), which may be stale: {error}"
            )
            log.warning("%s", warning)
            return copy.model_copy(update={"warnings": (warning,)})
        if not has_moved:
            return copy
        seen = self._sources.last_seen(source, copy.manifest.architecture)
        recipe = _RECIPES.validate_json(seen.recipe) if seen and seen.recipe else recipe_of(copy, source)
        try:
            return await self._obtain(recipe, access, progress)
        except NotFound as error:
            raise NotFound(
                error.message, hint=f"what it stood for before is still here, as {copy.id}"
            ) from None

    def knows(self, name: str) -> bool:
        """Whether `resolve` gives something for exactly this name or ID, with no guess at an image."""
        is_here = self._snapshots.exactly(name) or self._catalog.snapshots.called(name)
        return bool(is_here or name in BUILTINS or self._evicted(name))

    def _evicted(self, reference: str) -> tuple[str, str] | None:
        """Return the name that a template had when it was evicted, and its recipe."""
        found = ((name, self._catalog.get_meta(_EVICTED + qualified(name))) for name in spellings(reference))
        return next(((name, recipe) for name, recipe in found if recipe), None)

    def forget_evicted(self, name: str) -> None:
        self._catalog.delete_meta(_EVICTED + qualified(name))

    def evict(self, template: Snapshot) -> bool:
        """Remove a template if a registry's digest can make it again, as its name's next use will."""
        manifest = template.manifest
        source = (
            parse_source(template.source, NODE_ACCESS) if template.source and manifest.image_digest else None
        )
        # What a start command did may not come out the same twice.
        if not isinstance(source, ImageRef) or manifest.start_cmd:
            return False
        recipe = recipe_of(template, f"{template.source.partition('@')[0]}@{manifest.image_digest}")
        with self._catalog.transaction():
            for name in (*template.names, qualified(template.id, template.project)):
                self._catalog.set_meta(_EVICTED + name, _RECIPES.dump_json(recipe).decode())
            self._snapshots.discard(template.id)
        return True

    async def _make_once(self, recipe: Recipe, access: Access, progress: Progress) -> Snapshot:
        find = partial(self._catalog.snapshots.pulled_from, recipe.source, recipe.shape.architecture)
        earlier = find()
        async with self._coordinator.exclusively(qualified(recipe.source)):
            # Unlike an image's, a built-in's layers differ from host to host, so no cache would find it.
            if (
                recipe.source in BUILTINS
                and recipe == Recipe(recipe.source, Shape(architecture=recipe.shape.architecture))
                and not earlier
                and (made := find())
            ):
                return made
            return await self._make(recipe, access, progress)

    async def _make(self, recipe: Recipe, access: Access, progress: Progress) -> Snapshot:
        host, stamp = await self._services(), ""
        host.vmm_for(recipe.shape.architecture or self.default_architecture)  # Fails before a long download.
        with suppress(NotFound):  # The pull says it better.
            stamp = stamp_of(recipe.source, access)
        with host.layers.lease() as lease, step(f"pull {recipe.source}"):
            manifest = await self.disks.manifest_of(recipe, lease, access, progress)
            progress(Step(recipe.source, "Booting"))
            snapshot = await self.baked(manifest, "template", recipe.readiness, source=recipe.source)
            await self._transfers.share_boot_reads(manifest, snapshot.manifest.boot_reads)
        self._sources.note(recipe.source, snapshot, stamp=stamp, recipe=_RECIPES.dump_json(recipe).decode())
        await self._snapshots.flush()
        progress(Step(recipe.source, "Ready", 1, 1))
        return snapshot

    async def baked(
        self,
        manifest: Manifest,
        kind: SnapshotKind,
        readiness: Readiness,
        *,
        source: str = "",
        owner: str | None = None,
    ) -> Snapshot:
        """Boot a manifest that has no memory and save it, or find the snapshot that doing so gave before."""
        host = await self._services()
        described = manifest.model_dump_json(exclude={"id", "created", "boot_reads"})
        platform, agent = host.vmm_for(manifest.architecture).platform, agent_digest(manifest.architecture)
        key = hashlib.sha256(f"{kind} {source} {owner} {platform!r} {agent} {described}".encode()).hexdigest()

        def commit(capture: Capture) -> None:
            snapshot = Snapshot(manifest=capture.manifest, kind=kind, source=source, size=capture.size)
            self._snapshots.add(snapshot, cache_key=key, owner=owner)

        async def make(_: Progress) -> Snapshot:
            async with self._quota.admit_temporary(manifest.memory_mb):
                with step(f"boot {manifest.image or 'a template'}"):
                    return self._snapshots.get((await bake(host, manifest, readiness, commit)).id)

        return self._catalog.snapshots.cached(key) or await self._work.run(qualified(key), make)

    async def warm(self, snapshot: Snapshot, shape: Shape) -> Snapshot:
        """Return `snapshot` if it can be restored in that shape, else a form of it that booted so, once."""
        snapshot.manifest.check_is_one_machine(snapshot.label)
        check_platform(snapshot, shape.architecture)
        host = await self._services()
        manifest = self._snapshots.get(snapshot.id).manifest
        with self._snapshots.pinning(snapshot.id), host.layers.lease() as lease:
            changes = await self.disks.changes(manifest, shape, lease)
            if snapshot.kind != "template":
                if changes and manifest.frozen:
                    raise InvalidInput(
                        f"snapshot {snapshot.label} holds running processes, so its size cannot change",
                        hint="--cold boots its disk with another size",
                    )
                return self._snapshots.add_cold(snapshot, **changes) if changes else snapshot
            if not changes and _can_restore(manifest, host):
                return snapshot
            cold = derive(manifest, frozen=None, parent=snapshot.id, **changes)
            return await self.baked(cold, "cached", Readiness(), owner=snapshot.id)

    async def with_empty_drives(self, template: Snapshot, count: int) -> Snapshot:
        """Return a form of a template, or of one of its forms, that has booted with drives for volumes."""
        manifest = self._snapshots.get(template.id).manifest
        owner = template.id if template.kind == "template" else manifest.parent
        cold = derive(manifest, frozen=None, parent=owner).without_volumes()
        empty = Drive(name="", mount_path="", volume=LayerChain(size=VOLUME_DRIVE_BYTES))
        drives = (*cold.drives, *[empty] * count)
        return await self.baked(
            cold.model_copy(update={"drives": drives}), "cached", Readiness(), owner=owner
        )

    async def cold(
        self,
        target: str | Snapshot,
        shape: Shape,
        access: Access,
        progress: Progress = no_progress,
        drives: Sequence[DriveRequest] = (),
    ) -> Snapshot:
        """Return a snapshot that boots from the disk of `target`, which may be an image."""
        if len(drives) > DRIVE_LIMIT:
            raise LimitExceeded(f"a sandbox has at most {DRIVE_LIMIT} extra drives")
        host = await self._services()
        if isinstance(target, str) and (
            not target
            or is_id(target)
            or is_snapshot_url(target)
            or self.look_up(target, shape.architecture)
            or self._evicted(target)
        ):
            target = await self.resolve(target, access, progress, pull=True, architecture=shape.architecture)
        with host.layers.lease() as lease, step("prepare a disk"):
            if isinstance(target, str):
                manifest = await self.disks.manifest_of(Recipe(target, shape), lease, access, progress)
                changes = {}
            else:
                check_platform(target, shape.architecture)
                manifest = self._snapshots.get(target.id).manifest
                changes = await self.disks.changes(manifest, shape, lease)
                changes["parent"] = manifest.parent if target.kind == "internal" else target.id
            added = [await self.disks.drive(one, manifest, lease, access, progress) for one in drives]
            manifest = derive(manifest, frozen=None, drives=(*manifest.drives, *added), **changes)
            warnings = () if isinstance(target, str) else target.warnings
            return self._snapshots.add_transient(manifest).model_copy(update={"warnings": warnings})


def _can_restore(manifest: Manifest, host: HostServices) -> bool:
    if not manifest.frozen:
        return False
    try:
        check_restorable(manifest.id, manifest.frozen.platform, host.vmm_for(manifest.architecture).platform)
    except Incompatible:
        return False
    return True
