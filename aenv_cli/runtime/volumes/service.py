"""Volumes as users see them: making, finding, pushing and removing them."""

import re
from collections.abc import AsyncIterable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from aenv_cli.errors import Conflict, InvalidInput, LimitExceeded, NotFound
from aenv_cli.observers import Observers
from aenv_cli.registry.access import Access
from aenv_cli.registry.layers import Lease
from aenv_cli.registry.manifest import LayerChain
from aenv_cli.registry.progress import Progress, no_progress
from aenv_cli.registry.stores import PushResult
from aenv_cli.runtime.catalog.volumes import Claim, Volume, VolumeKind, VolumeMode
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.machine.drives import VOLUME_DRIVE_BYTES
from aenv_cli.runtime.projects import current_project, qualified, sees
from aenv_cli.runtime.records import NAME_LIMIT, has_labels, is_id, new_id, new_token, now
from aenv_cli.runtime.snapshot.pushes import Pushes
from aenv_cli.runtime.tasks import step
from aenv_cli.runtime.volumes.claims import Claims
from aenv_cli.runtime.volumes.contents import Contents
from aenv_cli.runtime.volumes.directory import Directory, name_taken, no_volume
from aenv_cli.runtime.volumes.folders import FolderVolumes
from aenv_cli.runtime.volumes.sources import Sources

DEFAULT_SIZE_MB = 65536
SIZE_MB_RANGE = (16, VOLUME_DRIVE_BYTES >> 20)


@dataclass(frozen=True)
class VolumeRecipe:
    """A block volume to be made. It has at most one source, and without one it is empty."""

    mode: VolumeMode = "exclusive"
    # 0 is the source's size, if it has one, or else the default.
    size_mb: int = 0
    # An image, a template, a snapshot, or the URL of a pushed volume or snapshot.
    image: str = ""
    from_volume: str = ""
    tar: AsyncIterable[bytes] | None = None
    # Whether an image that could be read on demand is downloaded.
    eager: bool = False

    def __post_init__(self) -> None:
        least, most = SIZE_MB_RANGE
        if self.size_mb and not least <= self.size_mb <= most:
            raise InvalidInput(f"a volume cannot have {self.size_mb} MiB", hint=f"give {least} to {most}")
        if sum(map(bool, (self.image, self.from_volume, self.tar))) > 1:
            raise InvalidInput("a volume has one source", hint="give an image, a volume or a folder")


def check_volume_name(name: str) -> None:
    if len(name) > NAME_LIMIT or not re.fullmatch(r"[\w-][\w.-]*", name, re.ASCII):
        raise InvalidInput(
            f"{name!r} cannot be a volume's name",
            hint=f"use up to {NAME_LIMIT} ASCII letters, digits and _ . -, with no dot first",
        )


class Volumes:
    """Each method takes a volume's name or ID, and sees only the caller's project."""

    def __init__(
        self, core: Core, directory: Directory, contents: Contents, claims: Claims, pushes: Pushes
    ) -> None:
        self._layers = core.layers
        self._snapshots = core.snapshots
        self._copies_last = timedelta(hours=core.settings.volume_copy_hours)
        self._directory = directory
        self._contents = contents
        self._claims = claims
        self._pushes = pushes
        self._sources = Sources(core)
        self.answer = claims.answer
        self.folders = FolderVolumes(core, directory)
        self.on_remove = Observers[[Volume]]()
        self.on_remove.add(self.folders.discard)

    async def look_up(self, reference: str) -> Volume | None:
        """An ID comes first, so that no name can stand in for another volume's."""
        found = await self._directory.get(reference) if is_id(reference) else None
        if found and sees(found.project):
            return found
        found = await self._directory.named(qualified(reference))
        return found if found and sees(found.project) else None

    async def find(self, reference: str) -> Volume:
        if volume := await self.look_up(reference):
            return volume
        raise no_volume(reference)

    async def all(self) -> list[Volume]:
        return [volume for volume in await self._directory.all() if sees(volume.project)]

    async def users(self, volume: Volume) -> list[Claim]:
        """List the sandboxes that mount it, stopped ones too."""
        return await self._claims.standing(volume)

    async def _new(self, name: str, kind: VolumeKind, labels: Mapping[str, str] | None) -> Volume:
        check_volume_name(name)
        volume = Volume(
            id=new_id(),
            name=name,
            project=current_project(),
            kind=kind,
            created_at=now(),
            labels=dict(labels or {}),
        )
        if await self._directory.named(volume.key):  # Before a pull that may take minutes.
            raise name_taken(volume)
        return volume

    async def create_folder(self, name: str, *, labels: Mapping[str, str] | None = None) -> Volume:
        volume = await self.folders.add((await self._new(name, "folder", labels)).but(token=new_token()))
        await self._snapshots.flush()
        return volume

    async def create_block(
        self,
        name: str,
        recipe: VolumeRecipe,
        *,
        labels: Mapping[str, str] | None = None,
        access: Access | None = None,
        progress: Progress = no_progress,
    ) -> Volume:
        """The name exists only once the volume is whole."""
        volume = await self._new(name, "block", labels)
        size, origin = (recipe.size_mb or DEFAULT_SIZE_MB) << 20, volume.id
        with self._layers.lease() as lease, step(f"create volume {name}"):
            if recipe.from_volume:
                original = await self._claims.saved(await self._block(recipe.from_volume))
                async with self._contents.of(original) as content:
                    disk, origin = content.manifest.disk, original.origin
                    lease.hold_all(disk.layers)
            elif recipe.image:
                disk = await self._sources.image(
                    recipe.image, size, lease, access or Access(), progress, eager=recipe.eager
                )
            elif recipe.tar:
                disk = await self._sources.tar(recipe.tar, size, lease, progress)
            else:
                disk = await self._sources.empty(size, lease)
            disk, size = await self._sized(disk, recipe, lease)
            facts = {"mode": recipe.mode, "size_mb": size >> 20, "source": recipe.from_volume or recipe.image}
            facts["is_blank"] = recipe == VolumeRecipe()
            return await self._contents.add(volume.but(origin=origin, lease=new_id(), **facts), disk)

    async def _sized(self, disk: LayerChain, recipe: VolumeRecipe, lease: Lease) -> tuple[LayerChain, int]:
        """Return the disk with the room that was asked for, and its size."""
        wanted = recipe.size_mb << 20
        if not (recipe.image or recipe.from_volume):
            return disk, disk.size
        size = await self._sources.size_of(disk)
        if size > VOLUME_DRIVE_BYTES:
            raise LimitExceeded(
                f"a volume has at most {SIZE_MB_RANGE[1]} MiB, and its source has {size >> 20}"
            )
        if recipe.from_volume and 0 < wanted < size:
            raise InvalidInput(
                f"a copy cannot be smaller than volume {recipe.from_volume}, which has {size >> 20} MiB",
                hint="leave the size out",
            )
        # Growing takes all of its layers, and one that is only read has no use for the room.
        if wanted > size and recipe.mode != "ro":
            return await self._sources.grown(disk, size, wanted, lease), wanted
        return disk, size

    async def _block(self, reference: str) -> Volume:
        if (volume := await self.find(reference)).kind != "block":
            raise InvalidInput(
                f"volume {volume.label} is a shared folder, which has no layers to copy or push",
                hint="copy its files into a block volume",
            )
        return volume

    async def push(self, reference: str, destination: str, access: Access, progress: Progress) -> PushResult:
        """Send it to a store or a registry, with what its writer has written so far."""
        volume = await self._claims.saved(await self._block(reference))
        async with self._contents.of(volume) as content:
            named = content.model_copy(update={"names": (f"volume {volume.label}",)})
            return await self._pushes.push(named, destination, access, progress, prefetch="drop")

    async def keep(self, reference: str) -> Volume:
        """Find a volume, and make it last if it is a copy that would expire."""
        while (volume := await self.find(reference)).made_for and volume.snapshot_id:
            await self._directory.replace(volume, volume.but(made_for="", unused_since=None))
        return volume

    async def remove(self, reference: str) -> Volume:
        while not await self._remove(volume := await self.find(reference)):
            pass
        return volume

    async def _remove(self, volume: Volume) -> bool:
        if users := await self.users(volume):
            raise Conflict(
                f"volume {volume.label} is in use: sandbox {users[0].sandbox_id} mounts it",
                hint="remove that sandbox first",
            )
        if is_removed := await self._directory.delete(volume):
            self.on_remove.notify(volume)
        return is_removed

    def expiry_of(self, volume: Volume) -> datetime | None:
        """When a copy that the node has made goes, if nothing mounts it by then."""
        if not volume.made_for:
            return None
        # One without content is left by a start that was killed, or by a sandbox that was lost.
        lasts = self._copies_last if volume.snapshot_id else timedelta()
        return (volume.unused_since or volume.created_at) + lasts

    async def prune(
        self, *, every: bool = False, expired: bool = False, labels: Iterable[str] = ()
    ) -> list[Volume]:
        """Remove the node's copies that nothing mounts, or with `every` all volumes that nothing mounts."""
        removed, labels = [], list(labels)
        for volume in await self.all():
            expiry = self.expiry_of(volume)
            is_due = every or (expiry and (not expired or expiry <= now()))
            with suppress(Conflict, NotFound):
                if is_due and has_labels(volume.labels, labels) and await self._remove(volume):
                    removed.append(volume)
        return removed
