"""A container's volumes and bind mounts."""

import os
import secrets
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from fastapi import Request

from aenv_cli.errors import AenvError, Conflict, InvalidInput
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import COMPOSE_PROJECT, COMPOSE_REPLACES, Mount, Sandbox
from aenv_cli.runtime.volumes import Volume, VolumeRecipe
from aenv_cli.server.docker.containers import options
from aenv_cli.server.docker.containers.lookup import find_container
from aenv_cli.server.docker.containers.mount_options import anonymous_mounts, tmpfs_of
from aenv_cli.server.docker.containers.request import Create, Driver, MountSpec
from aenv_cli.server.host_paths import check_host_path

ANONYMOUS = "com.docker.volume.anonymous"
_DRIVER_HINT = "the options are kind=block|folder and size-mb=N; for a folder of the host, use a bind mount"


async def ensure_volume(node: Node, name: str, labels: dict[str, str], driver: Driver) -> Volume:
    """As in Docker, one that exists stays as it is, and one without a name is anonymous."""
    given = dict(driver.options)
    kind, size = given.pop("kind", "block").lower(), given.pop("size-mb", "0")
    if driver.name not in ("", "local"):
        raise options.refusal(f"the volume driver {driver.name}", "the one driver is local")
    if (
        given
        or kind not in ("block", "folder")
        or not (size.isascii() and size.isdecimal() and len(size) < 20)
    ):
        raise options.refusal(f"the volume options {', '.join(driver.options)}", _DRIVER_HINT)
    if kind == "folder" and int(size):
        raise options.refusal("size-mb for a folder", "only a block volume has a size")
    if not name:
        name, labels = secrets.token_hex(32), labels | {ANONYMOUS: ""}
    with suppress(Conflict):
        if kind == "folder":
            return await node.volumes.create_folder(name, labels=labels)
        return await node.volumes.create_block(name, VolumeRecipe(size_mb=int(size)), labels=labels)
    return await node.volumes.find(name)


class Mounted(NamedTuple):
    mounts: tuple[Mount, ...]
    tmpfs: dict[str, str]
    warnings: list[str]


@asynccontextmanager
async def mounting(
    node: Node, request: Request, body: Create, asked: Sequence[MountSpec], images_volumes: Iterable[str]
) -> AsyncIterator[Mounted]:
    """Make what the mounts need. The block creates the container, or its anonymous volumes go again."""
    tmpfs, is_composed = tmpfs_of(body.host_config, asked), COMPOSE_PROJECT in body.labels
    taken = {*tmpfs, *(spec.target for spec in asked)}
    borrowed = {
        one.path: one for one in _borrowed(node, body.host_config.volumes_from) if one.path not in taken
    }
    # An image's VOLUME can be a folder of the container's disk, unless Compose is to pass it on.
    paths = [*body.volumes, *(images_volumes if is_composed else ())]
    specs = [spec for spec in (*asked, *anonymous_mounts(paths, {*taken, *borrowed})) if spec.type != "tmpfs"]
    for path in (*borrowed, *(spec.target for spec in specs)):
        if hiding := [folder for folder in tmpfs if path.startswith(f"{folder.rstrip('/')}/")]:
            raise options.refusal(f"a mount at {path}", f"the tmpfs at {hiding[0]} would hide it")
    mounts, made = list(borrowed.values()), []
    for mount in mounts:
        if mount.host_path:
            check_host_path(request, mount.host_path)
    try:
        for spec in specs:
            mounts.append(
                _bind(request, spec) if spec.type == "bind" else await _volume(node, spec, is_composed)
            )
            made += [] if spec.source else [mounts[-1]]
        async with node.container_volumes.sharing(
            [] if COMPOSE_REPLACES in body.labels else mounts
        ) as shared:
            yield Mounted(tuple(mounts), tmpfs, [*map(_now_shared, shared)])
    except BaseException:
        for mount in made:
            with suppress(AenvError):
                await node.volumes.remove(mount.volume)
        raise


def _now_shared(volume: Volume) -> str:
    return (
        f"Several containers mount the volume {volume.label}, so it is now a shared folder: "
        "forks share its files, and snapshots leave them out"
    )


def _borrowed(node: Node, volumes_from: Iterable[str]) -> Iterable[Mount]:
    for entry in volumes_from:
        reference, _, mode = entry.partition(":")
        if mode not in ("", "ro", "rw"):
            raise InvalidInput(f"invalid mode: {mode}")
        lender = find_container(node, reference)
        if not lender.options.mounts:
            raise options.refusal(f"--volumes-from {reference}", "it has none; give it a --volume")
        for one in lender.options.mounts:
            changes = {"volume_id": "", "kind": "", "is_anonymous": False}
            yield one.but(read_only=one.read_only or mode == "ro", **changes)


def _bind(request: Request, spec: MountSpec) -> Mount:
    check_host_path(request, spec.source)
    if not os.path.exists(spec.source):
        if not spec.bind_options.create_mountpoint:
            raise InvalidInput(
                f'invalid mount config for type "bind": bind source path does not exist: {spec.source}'
            )
        try:
            os.makedirs(spec.source, exist_ok=True)
        except OSError as error:
            raise InvalidInput(f"cannot create the mount source {spec.source}: {error.strerror}") from None
    return Mount(path=spec.target, host_path=spec.source, read_only=spec.read_only)


async def _volume(node: Node, spec: MountSpec, is_composed: bool) -> Mount:
    given = spec.volume_options
    volume = await ensure_volume(node, spec.source, given.labels, given.driver_config)
    return Mount(
        path=spec.target,
        volume=volume.label,
        read_only=spec.read_only,
        sub_path=given.subpath,
        seed=not given.no_copy,
        # Compose hands a container's anonymous volumes to its successor by name.
        is_anonymous=not spec.source or (is_composed and ANONYMOUS in volume.labels),
    )


def mounts_of(container: Sandbox) -> list[dict[str, object]]:
    """As `docker inspect` shows them. A volume has no path on the host that a program should use."""
    return [
        ({"Type": "bind", "Propagation": "rprivate"} if one.host_path else _volume_shown(one))
        | {"Source": one.host_path, "Destination": one.path, "Mode": "", "RW": not one.read_only}
        for one in container.options.mounts
    ]


def _volume_shown(mount: Mount) -> dict[str, object]:
    return {"Type": "volume", "Name": mount.volume, "Driver": "local", "Propagation": ""}
