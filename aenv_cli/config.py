"""Where a home keeps its files, and its settings. Every command imports this, so it stays light."""

import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from aenv_cli.errors import Incompatible, InvalidInput
from aenv_cli.files import read_text

CONFIG_VERSION = 1


def _xdg(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default) / "aenv"


def download_cache() -> Path:
    """The user's folder of things that can be made again, such as kernels. All homes share it."""
    return _xdg("XDG_CACHE_HOME", ".cache")


@dataclass(frozen=True)
class Home:
    root: Path
    config_dir: Path

    @classmethod
    def at(cls, root: Path) -> "Home":
        return cls(root.resolve(), root.resolve())

    @classmethod
    def from_env(cls) -> "Home":
        if root := os.environ.get("AENV_HOME"):
            return cls.at(Path(root).expanduser())
        return cls(_xdg("XDG_DATA_HOME", ".local/share").resolve(), _xdg("XDG_CONFIG_HOME", ".config"))

    def create(self) -> None:
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (self.run, self.logs, self.layers, self.remotes):
            folder.mkdir(mode=0o700, exist_ok=True)

    @property
    def config_file(self) -> Path:
        return self.config_dir / "config.toml"

    @property
    def catalog(self) -> Path:
        return self.root / "catalog.db"

    @property
    def cluster_file(self) -> Path:
        """It holds the ID of the cluster that the home has joined."""
        return self.root / "cluster"

    @property
    def layers(self) -> Path:
        return self.root / "layers"

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def folders(self) -> Path:
        """It holds the content of folder volumes, by their IDs."""
        return self.root / "folders"

    @property
    def remotes(self) -> Path:
        return self.root / "remotes"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def output(self) -> Path:
        """It holds the logs of main processes."""
        return self.root / "output"

    @property
    def node_log(self) -> Path:
        return self.logs / "node.log"

    @property
    def run(self) -> Path:
        return self.root / "run"

    @property
    def socket(self) -> Path:
        return self.run / "node.sock"

    @property
    def docker_socket(self) -> Path:
        return self.run / "docker.sock"


def _at_least(minimum: int, default: int) -> int:
    return field(default=default, metadata={"minimum": minimum})


@dataclass(frozen=True)
class Settings:
    """Each is a key of config.toml and, in capitals after `AENV_`, a variable that overrides it."""

    url: str = ""
    api_key: str = ""
    # "stand-in" and "null" run no real guest. They are for tests and benchmarks, and "auto" chooses neither.
    vmm: Literal["auto", "firecracker", "qemu", "stand-in", "null"] = "auto"
    accelerator: Literal["auto", "kvm", "emulation"] = "auto"
    firecracker: str = ""
    # A mirror of Firecracker's releases, for `aenv doctor --fix`.
    firecracker_releases: str = ""
    kernel: str = ""
    # For guests of the architecture that is not the host's.
    foreign_kernel: str = ""
    # What images and built-in templates are for where no `--platform` is given. Empty is the host's own.
    platform: Literal["", "linux/amd64", "linux/arm64"] = ""
    # Taken in place of `firecracker` and `kernel` on a host whose KVM is PVM.
    pvm_firecracker: str = ""
    pvm_kernel: str = ""
    jailer: bool = True
    cgroups: bool = True
    # Firecracker's counterpart of `cpu_model`: a template's name, or the path of one in JSON.
    cpu_template: str = ""
    # A QEMU CPU model. With one, snapshots move between hosts whose CPUs differ.
    cpu_model: str = ""
    # 0 is two, or one under emulation.
    cpus: int = 0
    memory_mb: int = _at_least(128, 1024)
    # The memory of a container of Docker's API that has no limit. The host pays only for what it touches.
    container_memory_mb: int = _at_least(128, 4096)
    # How much of each main process's output is kept.
    log_limit_mb: int = _at_least(8, 32)
    disk_mb: int = _at_least(256, 65536)
    # How much a sandbox may write to a disk between two snapshots; 0 is the disk's size.
    disk_write_limit_mb: int = 0
    # For each disk, and each direction of the network; 0 is no limit.
    disk_mb_per_second: int = 0
    disk_iops: int = 0
    network_mb_per_second: int = 0
    # How many machines to keep restored and waiting, for each template started in the last two minutes.
    ready_machines: int = 0
    # How many VMMs to keep started, with no guest yet, for each kind of restore that is in demand.
    standby_machines: int = 2
    # With less memory than this left, idle sandboxes are paused, and then new ones are refused. 0 is off.
    memory_reserve_mb: int = 512
    # The default for `--idle-pause`, in seconds, and for sandboxes that SDKs create. 0 is off.
    idle_pause: int = 0
    # A guest that is idle for this many seconds drops its cache of the disk, if that is large. 0 is off.
    reclaim_seconds: int = 20
    # Whether a guest drops a large cache of its disks before it is saved. What its template had cached stays.
    trim_cache: bool = True
    # How long a removed sandbox's history, and the snapshots of its recorded steps, are kept.
    history_hours: int = 24
    # How long a volume that was copied for a fork outlives its last sandbox.
    volume_copy_hours: int = 24
    # With less disk space than this left, the node drops what it can fetch or make again. 0 is off.
    disk_reserve_mb: int = 1024
    # How disks reach the VMM; `auto` is FUSE.
    block_device: Literal["auto", "fuse", "ublk"] = "auto"
    registry_mirror: str = ""
    # Further variables that a command lends the node, for credential helpers that aenv does not know.
    credential_env: tuple[str, ...] = ()
    store: str = ""
    # How long other hosts can still read a snapshot whose name a push has taken. With 0 only gc frees it,
    # which is the default because a paused sandbox on another host may need it for any length of time.
    store_grace_hours: int = 0
    cache_mb: int = _at_least(16, 20480)
    network: Literal["auto", "tap", "user", "none"] = "auto"
    subnet: str = "10.212.0.0/14"
    open_to_guests: tuple[str, ...] = ()
    # Sandboxes' ports are reached as PORT-ID.DOMAIN. Browsers and curl take *.localhost for loopback.
    domain: str = ""
    # A create whose metadata has this key starts from the image that the value names.
    image_metadata_key: str = ""
    # The service that is told of each sandbox's starts and stops, and how long each call to it may take.
    custom_extension_url: str = ""
    custom_extension_timeout_ms: int = _at_least(1, 5000)
    # What the kernel arguments that a caller gives may begin with.
    boot_args_prefixes: tuple[str, ...] = ()
    # With etcd's endpoints, `aenv serve` is a node of a cluster, which the others reach at `advertise`.
    etcd: tuple[str, ...] = ()
    advertise: str = ""
    etcd_prefix: str = "/aenv"
    etcd_user: str = ""
    etcd_password: str = ""
    # PEM files: the authority of etcd's certificate, the node's own for etcd, and the other nodes' authority.
    etcd_ca: str = ""
    etcd_cert: str = ""
    etcd_key: str = ""
    cluster_ca: str = ""
    # A node that etcd has not heard for this long is taken for dead, and as long again later taken over.
    lease_seconds: int = _at_least(2, 15)
    # How often a cluster's node saves each running sandbox to the store, and how many it runs. 0 is off.
    checkpoint_seconds: int = 0
    max_sandboxes: int = 0

    @classmethod
    def load(cls, home: Home, environ: Mapping[str, str] = os.environ) -> "Settings":
        known = {item.name: item for item in fields(cls)}
        values = {}
        for key, value in _read_config(home.config_file).items():
            name = key.lower().replace("-", "_")
            if name not in known:
                raise InvalidInput(
                    f"{home.config_file}: unknown key {key!r}", hint=_nearest(name, list(known))
                )
            values[name] = _convert(known[name], value, f"{home.config_file}: {key}")
        for name, item in known.items():
            variable = f"AENV_{name.upper()}"
            if text := environ.get(variable):
                values[name] = _convert(item, text, variable)
        return cls(**values)


def _read_config(path: Path) -> dict[str, object]:
    if not path.exists():
        return {}
    import tomllib

    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{path}: {error}", hint='text values need quotes, as in vmm = "qemu"') from None
    if (version := table.pop("version", CONFIG_VERSION)) != CONFIG_VERSION:
        raise Incompatible(
            f"{path}: version {version!r} is not one that this aenv reads", hint="upgrade aenv"
        )
    return table


def _nearest(word: str, choices: list[str]) -> str:
    import difflib

    return f"did you mean {difflib.get_close_matches(word, choices, n=1, cutoff=0)[0]!r}?"


_TRUTH = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}


def parse_truth(text: str) -> bool | None:
    return _TRUTH.get(text.strip().lower())


def _convert(item: "Field[Any]", value: object, where: str) -> Any:
    text = str(value).strip()
    if get_origin(item.type) is Literal:
        choices = list(get_args(item.type))
        if text.lower() in choices:
            return text.lower()
        raise InvalidInput(
            f"{where}: {value!r} is not one of {', '.join(choices)}", hint=_nearest(text.lower(), choices)
        )
    if item.type is int:
        minimum = item.metadata.get("minimum", 0)
        if text.isdecimal() and int(text) >= minimum:
            return int(text)
        wanted = f"a whole number from {minimum} up"
    elif item.type is bool:
        if (truth := parse_truth(text)) is not None:
            return truth
        wanted = "true or false"
    elif item.type is str:
        if isinstance(value, str):
            return text
        wanted = "text in quotes"
    else:
        parts = text.split(",") if isinstance(value, str) else value
        if isinstance(parts, list) and all(isinstance(part, str) for part in parts):
            return tuple(part.strip() for part in parts if part.strip())
        wanted = "a list of texts"
    raise InvalidInput(f"{where}: {value!r} is not {wanted}", hint=f"the default is {item.default!r}")
