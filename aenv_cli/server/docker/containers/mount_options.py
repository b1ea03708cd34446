"""What a request asks to have mounted, from Docker's several ways to say it."""

import posixpath
from collections.abc import Iterable

from aenv_cli.errors import InvalidInput
from aenv_cli.server.docker.containers import options
from aenv_cli.server.docker.containers.request import BindOptions, HostConfig, MountSpec, VolumeOptions

_ONE_WAY = "no mount passes between the host and a virtual machine"
# Of --volume: SELinux's labels, Docker Desktop's hints, and what holds anyway.
_HARMLESS = {"", "rw", "z", "Z", "cached", "consistent", "delegated", "private", "rprivate"}
_PROPAGATIONS = {"shared", "rshared", "slave", "rslave"}
_MOUNT = {"Consistency": options.meaningless()}
_BIND = {
    "Propagation": options.refused("bind-propagation", _ONE_WAY, unless=("private", "rprivate")),
    "ReadOnlyForceRecursive": options.honoured(),
}


def _of_bind(text: str) -> MountSpec:
    """Read --volume's SOURCE:TARGET[:MODES]."""
    parts = text.split(":")
    if len(parts) == 1:
        return MountSpec(type="volume", target=text)
    if len(parts) > 3 or not all(parts[:2]):
        raise InvalidInput(f"invalid volume specification: '{text}'")
    source, target, modes = parts[0], parts[1], set("".join(parts[2:]).split(","))
    for mode in modes - _HARMLESS - {"ro", "nocopy"}:
        raise (
            options.refusal(mode, _ONE_WAY)
            if mode in _PROPAGATIONS
            else InvalidInput(f"invalid mode: {mode}")
        )
    return MountSpec(
        type="bind" if source.startswith("/") else "volume",
        source=source,
        target=target,
        read_only="ro" in modes,
        bind_options=BindOptions(create_mountpoint=True),
        volume_options=VolumeOptions(no_copy="nocopy" in modes),
    )


def _checked(spec: MountSpec) -> MountSpec:
    options.check(spec.model_extra, _MOUNT, "Mounts")
    options.check(spec.bind_options.model_extra, _BIND, "BindOptions")
    options.check(spec.volume_options.model_extra, {}, "VolumeOptions")
    options.check(spec.tmpfs_options.model_extra, {}, "TmpfsOptions")
    for path in (spec.target, *([spec.source] if spec.type == "bind" else ())):
        if not path.startswith("/"):
            raise InvalidInput(f"invalid mount path: '{path}' mount path must be absolute")
    return spec.model_copy(update={"target": _normal(spec.target)})


def _normal(path: str) -> str:
    return "/" + posixpath.normpath(path).lstrip("/")


def asked_mounts(host: HostConfig) -> list[MountSpec]:
    specs = [_checked(spec) for spec in (*map(_of_bind, host.binds), *host.mounts)]
    targets = [*(spec.target for spec in specs), *map(_normal, host.tmpfs)]
    for target in targets:
        if targets.count(target) > 1:
            raise InvalidInput(f"Duplicate mount point: {target}")
    return specs


def anonymous_mounts(paths: Iterable[str], taken: Iterable[str]) -> list[MountSpec]:
    """`Config.Volumes` may also list paths that have another mount."""
    specs = {spec.target: spec for spec in (_checked(MountSpec(type="volume", target=one)) for one in paths)}
    return [specs[target] for target in sorted(specs.keys() - map(_normal, taken))]


def tmpfs_of(host: HostConfig, specs: Iterable[MountSpec]) -> dict[str, str]:
    """Return each folder with its options, as --tmpfs has them."""
    folders = dict(host.tmpfs)
    for spec in specs:
        if spec.type == "tmpfs":
            given = spec.tmpfs_options
            words = [f"size={given.size_bytes}"] * bool(given.size_bytes) + ["ro"] * spec.read_only
            words += [f"mode={given.mode:o}"] * bool(given.mode)
            folders[spec.target] = ",".join([*words, *map("=".join, given.options)])
    return folders
