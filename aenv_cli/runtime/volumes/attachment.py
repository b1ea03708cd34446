"""Getting a sandbox's volumes into the snapshot that its next machine starts from.

A guest sees only the drives that it booted with. So a template boots once more for each number of volumes,
with that many empty drives, and a start puts the volumes' layers behind those.
"""

import logging
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

from aenv_cli.errors import AenvError, Conflict, InvalidInput, LimitExceeded, NotFound
from aenv_cli.registry.layers import Lease
from aenv_cli.registry.manifest import Drive, HeldVolume, LayerChain, Manifest
from aenv_cli.runtime.catalog.volumes import Volume
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.records import Mount, Sandbox, Snapshot
from aenv_cli.runtime.snapshot.service import derive
from aenv_cli.runtime.templates import DRIVE_LIMIT, Templates
from aenv_cli.runtime.volumes.claims import Claims, is_holding
from aenv_cli.runtime.volumes.contents import Contents
from aenv_cli.runtime.volumes.copies import copies_of, copy_id
from aenv_cli.runtime.volumes.directory import Directory
from aenv_cli.runtime.volumes.paths import check_nesting, checked
from aenv_cli.runtime.volumes.service import Volumes

log = logging.getLogger(__name__)

_CHANGED = "it was booted from its disk, because a volume has changed since its memory was saved"


@dataclass
class _Start:
    """One sandbox on its way to a machine."""

    sandbox: Sandbox
    # Its record as it stands, if it has one.
    before: Sandbox | None
    snapshot: Snapshot
    lease: Lease
    rolls_back: bool = False
    # The volumes that it has claimed on the way.
    claimed: list[str] = field(default_factory=list)

    def saved_drive(self, path: str) -> Drive | None:
        drives = self.snapshot.manifest.drives
        return next((drive for drive in drives if drive.holds and drive.mount_path == path), None)


class Attachments:
    def __init__(
        self,
        core: Core,
        directory: Directory,
        contents: Contents,
        claims: Claims,
        volumes: Volumes,
        templates: Templates,
    ) -> None:
        self._core = core
        self._snapshots = core.snapshots
        self._directory = directory
        self._contents = contents
        self._claims = claims
        self._volumes = volumes
        self._templates = templates

    @asynccontextmanager
    async def registered(self, sandbox: Sandbox, snapshot: Snapshot) -> AsyncIterator[Sandbox]:
        """Its volumes cannot be removed from now on, but stay free for others."""
        async with self._claiming(sandbox, snapshot) as start:
            for mount in start.sandbox.options.mounts:
                if mount.volume_id and not mount.is_inherited:
                    await self._register(start, mount)
            yield start.sandbox

    @asynccontextmanager
    async def attached(
        self, sandbox: Sandbox, snapshot: Snapshot, *, rolls_back: bool
    ) -> AsyncIterator[tuple[Sandbox, Snapshot]]:
        if not (sandbox.options.mounts or snapshot.manifest.drives):
            yield sandbox, snapshot
            return
        async with self._claiming(sandbox, snapshot) as start:
            start.rolls_back = rolls_back
            mounts = _with_saved_volumes(start)
            if _needs_new_drives(start, mounts) and snapshot.kind not in ("template", "cached"):
                _check_may_boot(start)
            settled = [await self._settle(start, mount) for mount in mounts]
            start.sandbox = _with_mounts(start.sandbox, [mount for mount, _ in settled])
            manifest = await self._manifest_with(start, [drive for _, drive in settled if drive])
            if manifest is None:
                yield start.sandbox, snapshot
                return
            # To a main process and its logs, it is still the snapshot that the sandbox had.
            if sandbox.snapshot_id == snapshot.id:
                start.sandbox = start.sandbox.but(snapshot_id=manifest.id)
            with self._snapshots.pinning(manifest.id):
                filled = Snapshot(manifest=manifest, kind="internal")
                yield start.sandbox, self._snapshots.add(filled, predecessor=start.snapshot.id)

    @asynccontextmanager
    async def _claiming(self, sandbox: Sandbox, snapshot: Snapshot) -> AsyncIterator[_Start]:
        """If the block fails, the claims that the sandbox's record does not have are withdrawn."""
        mounts = [await self._resolved(mount) for mount in checked(sandbox.options.mounts)]
        mounts = [await self._volumes.folders.located(one) if one.is_shared else one for one in mounts]
        check_nesting(mounts)
        _check_drives(mounts, snapshot.manifest)
        with ExitStack() as stack:
            stack.enter_context(self._claims.launching(sandbox.id))
            lease = stack.enter_context(self._core.layers.lease())
            # Its layers may have been compacted while this sandbox waited for its turn.
            snapshot = self._snapshots.get(snapshot.id)
            lease.hold_all(layer for drive in snapshot.manifest.drives for layer in drive.volume.layers)
            start = _Start(_with_mounts(sandbox, mounts), self._core.records.get(sandbox.id), snapshot, lease)
            try:
                yield start
            except BaseException:
                kept = {mount.volume_id for mount in start.before.options.mounts} if start.before else ()
                for volume_id in set(start.claimed).difference(kept):
                    with suppress(AenvError):  # A claim without its sandbox counts for nothing.
                        await self._claims.withdraw(volume_id, sandbox.id)
                raise

    async def _resolved(self, mount: Mount) -> Mount:
        # A second container may have made a folder of it since this one was created.
        known = await self._directory.get(mount.volume_id) if mount.kind == "block" else None
        if known and known.kind == "folder":
            return _of(known, mount)
        if mount.volume_id or not mount.volume:
            return mount
        volume = await self._volumes.keep(mount.volume)
        read_only = mount.read_only or volume.mode == "ro"
        return _of(volume, mount).but(read_only=read_only)

    async def _register(self, start: _Start, mount: Mount) -> None:
        start.claimed.append(mount.volume_id)
        await self._claims.register(
            mount.volume_id, self._claims.new(start.sandbox.id, read_only=mount.read_only)
        )

    async def _acquire(self, start: _Start, volume_id: str, mount: Mount) -> Volume:
        start.claimed.append(volume_id)
        return await self._claims.acquire(
            volume_id, self._claims.new(start.sandbox.id, read_only=mount.read_only)
        )

    async def _settle(self, start: _Start, mount: Mount) -> tuple[Mount, Drive | None]:
        """Claim a mount's volume. Return the mount as it is from now on, and a block volume's drive."""
        if mount.kind != "block":
            if mount.volume_id:
                await self._register(start, mount)
            return mount, None
        saved = start.saved_drive(mount.path)
        volume = None if mount.is_inherited else await self._directory.get(mount.volume_id)
        if volume:
            volume, disk = await self._own(start, volume, mount, saved)
        elif saved or mount.is_inherited:
            volume, disk = await self._inherited(start, mount, saved)
        else:
            raise NotFound(f"volume {mount.volume} has been removed", hint="start another sandbox")
        mount = _of(volume, mount)
        return mount, _drive(volume, mount, disk)

    async def _own(
        self, start: _Start, volume: Volume, mount: Mount, saved: Drive | None
    ) -> tuple[Volume, LayerChain]:
        if start.rolls_back and saved and saved.holds and saved.holds.origin != volume.origin:
            raise Conflict(
                f"snapshot {start.snapshot.label} has volume {saved.name} at {mount.path}, "
                f"and going back to it would overwrite volume {volume.label}",
                hint="start another sandbox from it",
            )
        # The same sandbox with the same drive has had its place all along, unless it has stopped.
        has_place = mount.read_only or volume.writer == start.sandbox.id
        if not (start.before and is_holding(start.before) and has_place and _is_leased(saved, volume)):
            volume = await self._acquire(start, volume.id, mount)
        if saved and (start.rolls_back or (start.before and _is_leased(saved, volume))):
            return volume, saved.volume
        if start.before and (newest := await self._claims.newest(start.before, volume, start.lease)):
            return volume, newest
        return volume, await self._content(start, volume)

    async def _content(self, start: _Start, volume: Volume) -> LayerChain:
        async with self._contents.of(volume) as content:
            start.lease.hold_all(content.manifest.disk.layers)
            return content.manifest.disk

    async def _inherited(self, start: _Start, mount: Mount, saved: Drive | None) -> tuple[Volume, LayerChain]:
        """Share a volume that the sandbox only reads and that is as the snapshot has it. Copy any other."""
        sandbox, is_fork = start.sandbox, bool(mount.volume)
        own_id = copy_id(sandbox, mount.volume_id, saved.holds if saved else None)
        # Another member of its network, or an earlier attempt, may have made the copy.
        if await self._directory.get(own_id):
            volume = await self._acquire(start, own_id, mount)
            has_memory = start.snapshot.manifest.frozen and is_holding(sandbox)
            is_own = has_memory or not volume.snapshot_id
            return volume, saved.volume if saved and is_own else await self._content(start, volume)
        original = await self._directory.get(mount.volume_id)
        if not saved:  # It is the copy of a container that had not started yet.
            original = await self._claims.saved(await self._volumes.find(mount.volume_id))
            saved = _drive(original, mount, await self._content(start, original))
        may_share = original and original.project == sandbox.project and (is_fork or original.mode == "ro")
        if original and may_share and mount.read_only and _is_leased(saved, original):
            with suppress(Conflict, NotFound):  # A writer or a removal has come first.
                return await self._acquire(start, original.id, mount), saved.volume
        return await self._copy(start, own_id, mount, saved), saved.volume

    async def _copy(self, start: _Start, own_id: str, mount: Mount, saved: Drive) -> Volume:
        claim = self._claims.new(start.sandbox.id, read_only=mount.read_only)
        start.claimed.append(own_id)
        for copy in copies_of(saved, start.sandbox, own_id):
            with suppress(Conflict):  # The name or the ID is taken.
                if mount.read_only:
                    return await self._contents.add(copy, saved.volume, claim)
                # Its content stays in its writer's drive, so that a fork waits for no flush and no upload.
                await self._directory.add(copy := copy.but(writer=start.sandbox.id), claim)
                return copy
        return await self._acquire(start, own_id, mount)

    async def _manifest_with(self, start: _Start, drives: list[Drive]) -> Manifest | None:
        """Return the manifest of a snapshot that has these drives, or None if the one at hand has."""
        saved = [drive for drive in start.snapshot.manifest.drives if drive.holds]
        by_path = {drive.mount_path: drive for drive in drives}
        if by_path == {drive.mount_path: drive for drive in saved}:
            return None
        if start.snapshot.kind in ("template", "cached"):
            return await self._template_with(start, drives)
        # Read again, because its layers may have been compacted meanwhile.
        manifest = self._snapshots.get(start.snapshot.id).manifest
        is_alike = len(saved) == len(drives) and all(_is_alike(old, by_path[old.mount_path]) for old in saved)
        if is_alike:
            relabelled = tuple(by_path[one.mount_path] if one.holds else one for one in manifest.drives)
            return derive(manifest, drives=relabelled, main=manifest.main)
        if manifest.frozen:
            _check_may_boot(start)
            if is_holding(start.sandbox):
                log.warning("%s", _CHANGED, extra={"sandbox": start.sandbox.id})
        return derive(manifest, frozen=None, drives=(*_others(manifest), *drives), main=manifest.main)

    async def _template_with(self, start: _Start, drives: list[Drive]) -> Manifest:
        host = await self._core.supervisor.services()
        start.snapshot = await self._templates.with_empty_drives(start.snapshot, len(drives))
        empty = start.snapshot.manifest
        assert empty.frozen
        frozen = empty.frozen.model_copy(update={"awaits_volumes": True})
        manifest = derive(empty, frozen=frozen, drives=(*_others(empty), *drives))
        # Volumes and shared folders may lie within each other, and so are mounted together.
        if any(mount.is_shared for mount in start.sandbox.options.mounts):
            return manifest
        return self._core.launcher.premounted(host, manifest, start.sandbox.project)


def _of(volume: Volume, mount: Mount) -> Mount:
    return mount.but(volume=volume.name, volume_id=volume.id, kind=volume.kind, is_inherited=False)


def _with_mounts(sandbox: Sandbox, mounts: list[Mount]) -> Sandbox:
    return sandbox.but(options=sandbox.options.model_copy(update={"mounts": tuple(mounts)}))


def _with_saved_volumes(start: _Start) -> list[Mount]:
    """Return the sandbox's mounts, and one for each other volume that the snapshot has."""
    mounts = list(start.sandbox.options.mounts)
    taken = {mount.path for mount in mounts}
    for drive in start.snapshot.manifest.drives:
        if (held := drive.holds) and drive.mount_path not in taken:
            own = Mount(
                path=drive.mount_path, sub_path=drive.sub_path, read_only=held.read_only, seed=held.seed
            )
            mounts.append(own.but(volume_id=held.id, kind="block", is_inherited=True))
    _check_drives(mounts, start.snapshot.manifest)
    return mounts


def _drive(volume: Volume, mount: Mount, disk: LayerChain) -> Drive:
    held = HeldVolume(
        id=volume.id,
        origin=volume.origin,
        lease=volume.lease,
        mode=volume.mode,
        size_mb=volume.size_mb,
        labels=volume.labels,
        read_only=mount.read_only,
        seed=mount.seed,
    )
    return Drive(name=volume.name, mount_path=mount.path, sub_path=mount.sub_path, volume=disk, holds=held)


def _others(manifest: Manifest) -> list[Drive]:
    """The drives that hold no volume, and are not kept for one."""
    return [drive for drive in manifest.drives if drive.mount_path and not drive.holds]


def _is_leased(drive: Drive | None, volume: Volume) -> bool:
    return bool(drive and drive.holds and (drive.holds.id, drive.holds.lease) == (volume.id, volume.lease))


def _is_alike(old: Drive, new: Drive) -> bool:
    """Whether a guest that has one of them mounted could not tell the other from it."""
    assert old.holds and new.holds
    return (old.volume, old.sub_path, old.holds.read_only) == (new.volume, new.sub_path, new.holds.read_only)


def _check_drives(mounts: list[Mount], manifest: Manifest) -> None:
    blocks, others = [mount for mount in mounts if mount.kind == "block"], _others(manifest)
    if len(blocks) + len(others) > DRIVE_LIMIT:
        raise LimitExceeded(f"a sandbox has at most {DRIVE_LIMIT} block volumes and extra drives together")
    counts = Counter(mount.volume_id for mount in blocks)
    for mount in blocks:
        if counts[mount.volume_id] > 1 and mount.volume:
            raise InvalidInput(f"a sandbox can mount volume {mount.volume} only once", hint="link to it")
    if taken := {drive.mount_path for drive in others} & {mount.path for mount in mounts}:
        raise InvalidInput(f"an extra drive is mounted at {min(taken)}", hint="choose another path")


def _needs_new_drives(start: _Start, mounts: list[Mount]) -> bool:
    blocks = (mount for mount in mounts if mount.kind == "block")
    return bool(start.snapshot.manifest.frozen) and not all(start.saved_drive(one.path) for one in blocks)


def _check_may_boot(start: _Start) -> None:
    """A snapshot that a user has named is started with its processes, or not at all."""
    if start.rolls_back or not start.before:
        raise InvalidInput(
            f"snapshot {start.snapshot.label} holds running processes, so it cannot get other block volumes",
            hint="`aenv start --cold` boots its disk with them",
        )
