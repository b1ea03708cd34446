"""The disks that machines boot from: pulled, built in, imported or grown."""

import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from aenv_cli.architectures import Architecture
from aenv_cli.registry.access import Access
from aenv_cli.registry.convert import convert_layer, empty_disk, find_converted, grow_disk
from aenv_cli.registry.images import Image, pull_image
from aenv_cli.registry.layers import Lease
from aenv_cli.registry.manifest import Drive, ImageConfig, LayerChain, Manifest
from aenv_cli.registry.progress import Progress, Step
from aenv_cli.runtime.machine.services import GetServices, HostServices
from aenv_cli.runtime.records import new_id, now
from aenv_cli.runtime.snapshot.service import derive
from aenv_cli.runtime.snapshot.transfers import NODE_ACCESS, Transfers
from aenv_cli.runtime.tasks import in_thread
from aenv_cli.runtime.templates.builtin import BUILTINS
from aenv_cli.runtime.templates.recipes import DriveRequest, Recipe, Shape


class Disks:
    def __init__(self, transfers: Transfers, services: GetServices) -> None:
        self._transfers = transfers
        self._services = services

    async def manifest_of(self, recipe: Recipe, lease: Lease, access: Access, progress: Progress) -> Manifest:
        host = await self._services()
        start_cmd, ready_cmd = recipe.start_cmd, recipe.ready_cmd
        architecture = recipe.shape.architecture or host.default_architecture
        disk_size = (recipe.shape.disk_mb or host.settings.disk_mb) << 20
        if recipe.source in BUILTINS:
            progress(Step(recipe.source, "Building"))
            builtin = await in_thread(lambda _: BUILTINS[recipe.source](architecture))
            disk = await in_thread(lambda _: _convert_tars(builtin.layers, lease, disk_size))
            image = Image(reference=recipe.source, digest="", config=builtin.config, disk=disk)
            start_cmd, ready_cmd = start_cmd or builtin.start_cmd, ready_cmd or builtin.ready_cmd
        else:
            image = await self._image(
                host, recipe.source, architecture, lease, access, disk_size, recipe.eager, progress
            )
        return derive(_manifest_of(image, recipe.shape, host), start_cmd=start_cmd, ready_cmd=ready_cmd)

    async def manifest_of_tar(self, tar: Path, shape: Shape, lease: Lease) -> Manifest:
        """Make a disk of a plain tar of a root file system."""
        host = await self._services()
        size = (shape.disk_mb or host.settings.disk_mb) << 20
        disk = await in_thread(lambda _: _convert_tars([tar], lease, size))
        return _manifest_of(Image("an imported tar", "", ImageConfig(), disk), shape, host)

    async def drive(
        self, request: DriveRequest, machine: Manifest, lease: Lease, access: Access, progress: Progress
    ) -> Drive:
        host = await self._services()
        size = (request.disk_mb or host.settings.disk_mb) << 20
        image = await self._image(
            host, request.source, machine.architecture, lease, access, size, False, progress
        )
        return Drive(
            name=request.name,
            volume=image.disk,
            mount_path=request.mount_path,
            read_only=request.read_only,
            sub_path=request.sub_path,
        )

    async def changes(self, manifest: Manifest, shape: Shape, lease: Lease) -> dict[str, object]:
        """Return the fields in which a manifest must change to have a shape."""
        lease.hold_all(manifest.layers)
        wanted = {"cpus": shape.cpus, "memory_mb": shape.memory_mb, "init": shape.init}
        changes = {key: value for key, value in wanted.items() if value and value != getattr(manifest, key)}
        if shape.disk_mb and shape.disk_mb << 20 != manifest.disk.size:
            await self._transfers.download(manifest.disk.layers, lease)
            changes["disk"] = await in_thread(lambda _: grow_disk(lease, manifest.disk, shape.disk_mb << 20))
        return changes

    async def _image(
        self,
        host: HostServices,
        source: str,
        architecture: Architecture,
        lease: Lease,
        access: Access,
        size: int,
        eager: bool,
        progress: Progress,
    ) -> Image:
        pull = partial(pull_image, source, lease, access, disk_size=size, remotes=self._transfers.remotes)
        return await in_thread(
            lambda report: pull(
                architecture=architecture,
                eager=eager,
                store=host.settings.store,
                store_access=NODE_ACCESS,
                progress=report,
            ),
            progress,
        )


def _manifest_of(image: Image, shape: Shape, host: HostServices) -> Manifest:
    architecture = shape.architecture or host.default_architecture
    return Manifest(
        architecture=architecture,
        id=new_id(),
        created=now(),
        image=image.reference,
        image_digest=image.digest,
        config=image.config,
        cpus=shape.cpus or host.default_cpus(architecture),
        memory_mb=shape.memory_mb or host.settings.memory_mb,
        init=shape.init,
        disk=image.disk,
        boot_reads=image.boot_reads,
    )


def _convert_tars(tars: Sequence[Path], lease: Lease, size: int) -> LayerChain:
    disk = empty_disk(lease, size)
    for path in tars:
        with open(path, "rb") as tar:
            diff_id = f"sha256:{hashlib.file_digest(tar, 'sha256').hexdigest()}"
        disk = find_converted(lease, disk, diff_id) or convert_layer(
            lease, disk, diff_id, path, lambda _: None
        )
    return disk
