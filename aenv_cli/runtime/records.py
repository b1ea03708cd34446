"""What the catalog remembers of snapshots and sandboxes."""

import hashlib
import re
import secrets
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Interface
from typing import Literal, get_args

from pydantic import ConfigDict, Field, JsonValue

from aenv_cli.errors import InvalidInput
from aenv_cli.registry.manifest import Manifest, Platform, Record
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.projects import current_project

NAME_LIMIT = 255

# Users see the first two. A cached one can be made again; an internal one lives while something needs it.
SnapshotKind = Literal["template", "snapshot", "cached", "internal"]
SandboxState = Literal["running", "paused", "crashed"]
STATES: tuple[SandboxState, ...] = get_args(SandboxState)
# What callers see. The state is only the machine's, and a stopped sandbox is stored as a paused one.
# As a node counts its sandboxes. A stopped one is stored as paused, but its main process does not run.
CountedState = SandboxState | Literal["stopped"]
COUNTED_STATES: tuple[CountedState, ...] = (*STATES, "stopped")
Status = Literal["created", "running", "paused", "exited", "crashed"]
# The exit status of a process that SIGKILL ended, or that ended with its machine.
KILLED = 137


def new_id() -> str:
    return secrets.token_hex(10)


def is_id(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9a-f]{20}", text))


def long_id(identifier: str) -> str:
    """An ID in the 64 digits that Docker's clients expect. It begins with the ID itself."""
    return identifier + hashlib.sha256(identifier.encode()).hexdigest()[len(identifier) :]


def shortened(reference: str) -> str:
    """Return the ID that a long ID, or enough of its beginning, stands for. Other text stays as it is."""
    identifier = reference[:20]
    return identifier if is_id(identifier) and long_id(identifier).startswith(reference) else reference


def new_token() -> str:
    """A sandbox's secret. It ends in a checksum, by which any node can keep it from a guest."""
    secret = secrets.token_hex(18)
    return secret + _checksum(secret)


def is_token(text: str) -> bool:
    return text[36:] == _checksum(text[:36])


def _checksum(secret: str) -> str:
    return hashlib.sha256(f"aenv {secret}".encode(errors="replace")).hexdigest()[:12]


def now() -> datetime:
    """The time to the millisecond, which is what the API reports and what its filters get back."""
    moment = datetime.now(UTC)
    return moment.replace(microsecond=moment.microsecond // 1000 * 1000)


def check_name(name: str) -> None:
    if len(name) > NAME_LIMIT or not re.fullmatch(r"\w[\w.:/@+-]*", name):
        raise InvalidInput(
            f"{name!r} cannot be a name",
            hint=f"use up to {NAME_LIMIT} letters, digits and _ . : / @ + -, with a letter or digit first",
        )


def has_labels(labels: Mapping[str, str], wanted: Iterable[str]) -> bool:
    """Each that is wanted is KEY or KEY=VALUE."""
    parts = (one.partition("=") for one in wanted)
    return all(key in labels and (not equals or labels[key] == value) for key, equals, value in parts)


class Snapshot(Record):
    manifest: Manifest
    kind: SnapshotKind
    project: str = Field(default_factory=current_project)
    # As the caller knows them.
    names: tuple[str, ...] = ()
    # The sandbox that it was taken of, or the source that it was pulled from.
    sandbox_id: str = ""
    source: str = ""
    # Whether it would survive a power cut.
    durable: bool = False
    # The bytes of the layers that it added to its parent's.
    size: int = 0
    # For the caller who has just named it. They are not stored.
    warnings: tuple[str, ...] = Field(default=(), exclude=True)

    @property
    def id(self) -> str:
        return self.manifest.id

    @property
    def label(self) -> str:
        return self.names[0] if self.names else self.id


class PublishedPort(Record):
    address: str
    host_port: int
    guest_port: int
    # Whether the node chose `host_port`. It then chooses anew for each start of a main process.
    is_ephemeral: bool = False


class Mount(Record):
    """A volume, or a folder of the host, at a path of the guest."""

    path: str
    # A caller gives one of these two: a volume's name or ID, or an absolute path.
    volume: str = ""
    host_path: str = ""
    read_only: bool = False
    # The folder within it that is shown, if not all of it.
    sub_path: str = ""
    # Whether an empty volume first gets what the image has at that path.
    seed: bool = False
    # Whether the volume was made for this container, and may go with it.
    is_anonymous: bool = False
    # What the node has found the volume to be.
    volume_id: str = ""
    kind: Literal["", "block", "folder"] = ""
    # The node that has a shared folder, and a host's path without its symlinks.
    node: str = ""
    real_path: str = ""
    # A fork's mount of its parent's block volume, until its start has given it a copy.
    is_inherited: bool = False

    @property
    def is_shared(self) -> bool:
        """Whether it is a folder of the host, which no snapshot holds."""
        return self.kind == "folder" or bool(self.host_path)

    def but(self, **changes: object) -> "Mount":
        return self.model_copy(update=changes)


class Membership(Record):
    """A sandbox's place in a private network."""

    network_id: str
    network_name: str
    address: IPv4Interface
    internal: bool = False
    aliases: tuple[str, ...] = ()
    # In a copy of a network, the name by which its peers knew it in the original.
    former_name: str = ""


class SandboxOptions(Record):
    """What a caller chooses about a sandbox. Its forks inherit all but the name, ports and networks."""

    name: str = ""
    # Seconds; 0 is never.
    timeout: int = 300
    on_timeout: Literal["pause", "pause-disk", "kill"] = "pause"
    auto_resume: bool = False
    # Seconds of idleness after which the node pauses it; 0 is never.
    idle_pause: int = 0
    # Seconds after which a paused sandbox is removed; None keeps it.
    paused_retention: int | None = None
    metadata: dict[str, str] = {}
    env: dict[str, str] = {}
    egress: EgressRules = EgressRules()
    ports: tuple[PublishedPort, ...] = ()
    networks: tuple[Membership, ...] = ()
    mounts: tuple[Mount, ...] = ()
    # Whether envd, and the other ports, demand a token.
    secure: bool = False
    private_ports: bool = False
    # Whether each command is followed by a snapshot.
    record: bool = False
    # For the operator's extension, and for the guest's kernel at each boot.
    extension_params: dict[str, JsonValue] = {}
    boot_args: str = ""
    # Settings that only the API's own layer acts on.
    extra: dict[str, JsonValue] = {}

    @property
    def folders_node(self) -> str:
        """The node that has its shared folders, and that it therefore cannot leave. "" if it has none."""
        return next((one.node for one in self.mounts if one.is_shared), "")

    @property
    def network_ids(self) -> set[str]:
        return {one.network_id for one in self.networks}

    def membership(self, network_id: str) -> Membership | None:
        return next((one for one in self.networks if one.network_id == network_id), None)

    @property
    def is_internal(self) -> bool:
        """Whether it is on private networks of which none has a way out."""
        return bool(self.networks) and all(one.internal for one in self.networks)

    @property
    def egress_in_force(self) -> EgressRules:
        return EgressRules.parse(internet=False) if self.is_internal else self.egress

    def without_networks(self) -> "SandboxOptions":
        """Leaving an internal network opens no way out."""
        return (
            self.model_copy(update={"networks": (), "egress": self.egress_in_force})
            if self.networks
            else self
        )

    def for_fork(self, timeout: int | None) -> "SandboxOptions":
        timeout = self.timeout if timeout is None else timeout
        mounts = tuple(mount.but(is_inherited=mount.kind == "block") for mount in self.mounts)
        fresh = {"name": "", "ports": (), "timeout": timeout, "mounts": mounts}
        return self.without_networks().model_copy(update=fresh)


class HealthCheck(Record):
    """A command that tells whether a main process works. Times are seconds."""

    argv: tuple[str, ...]
    interval: float = 30.0
    timeout: float = 30.0
    # How many failures in a row make it unhealthy. Those of the start period do not count.
    retries: int = 3
    start_period: float = 0.0
    start_interval: float = 5.0


class HealthResult(Record):
    started_at: datetime
    finished_at: datetime
    exit_code: int
    output: str


class Health(Record):
    status: Literal["starting", "healthy", "unhealthy"] = "starting"
    failures: int = 0
    results: tuple[HealthResult, ...] = ()


class GuestSettings(Record):
    """What is set in the guest before a main process starts. It holds for all the sandbox's commands."""

    # Each name with its address.
    hosts: tuple[tuple[str, str], ...] = ()
    nameservers: tuple[str, ...] = ()
    dns_search: tuple[str, ...] = ()
    dns_options: tuple[str, ...] = ()
    shm_size: int = 0
    # Each folder with the options of its mount.
    tmpfs: dict[str, tuple[str, ...]] = {}
    sysctls: dict[str, str] = {}
    # Each resource with its soft and its hard limit. Resources and capabilities go by their numbers in Linux.
    ulimits: tuple[tuple[int, int, int], ...] = ()
    dropped_capabilities: tuple[int, ...] = ()
    no_new_privileges: bool = False
    # Beside the user's own, by name or number.
    groups: tuple[str, ...] = ()


class MainSpec(Record):
    """What a caller chooses about a main process."""

    argv: tuple[str, ...]
    # Empty for the image's. They are also the defaults of the sandbox's other commands.
    cwd: str = ""
    user: str = ""
    hostname: str = ""
    tty: bool = False
    # Columns and rows, until a caller changes them.
    terminal_size: tuple[int, int] = (80, 24)
    stdin: bool = False
    # Whether the input ends with that of the first caller who attaches.
    stdin_once: bool = False
    auto_remove: bool = False
    # After which ends it starts again, and how often after a failure; 0 is no limit.
    restart: Literal["no", "on-failure", "always"] = "no"
    restart_limit: int = 0
    stop_signal: int = 15
    # Seconds from that signal to the kill; None is never.
    stop_timeout: float | None = 10.0
    # For all the sandbox's commands together: bytes, cores and tasks. 0 is no limit.
    memory_limit: int = 0
    cpu_limit: float = 0.0
    pids_limit: int = 0
    health: HealthCheck | None = None
    guest: GuestSettings = GuestSettings()
    # Settings that only the API's own layer acts on.
    extra: dict[str, JsonValue] = {}


class MainProcess(Record):
    """The process whose end stops its sandbox, as of its latest run."""

    spec: MainSpec
    status: Literal["created", "running", "exited"] = "created"
    # How often it has been started, or has failed to start.
    runs: int = 0
    # How often its policy has started it since a caller did, and whether that is over until one does again.
    restarts: int = 0
    is_halted: bool = False
    # How often its logs have been replaced by those of a snapshot.
    rewinds: int = 0
    pid: int = 0
    # What the guest's agent knows it by.
    command_id: str = ""
    exit_code: int = 0
    oom_killed: bool = False
    error: str = ""
    started_at: datetime | None = None
    finished_at: datetime | None = None
    health: Health | None = None

    def but(self, **changes: object) -> "MainProcess":
        return self.model_copy(update=changes)

    @property
    def awaits_restart(self) -> bool:
        if self.status != "exited" or self.is_halted or 0 < self.spec.restart_limit <= self.restarts:
            return False
        return self.spec.restart == "always" or (self.spec.restart == "on-failure" and self.exit_code != 0)

    def exited(self, code: int, *, oom_killed: bool = False, error: str = "") -> "MainProcess":
        return self.but(
            status="exited", pid=0, exit_code=code, oom_killed=oom_killed, error=error, finished_at=now()
        )


class MachineRecord(Record):
    """Enough for a later node to adopt a running VMM."""

    name: str
    pid: int
    started: int
    platform: Platform


class Sandbox(Record):
    model_config = ConfigDict(serialize_by_alias=True)

    id: str
    # Empty for the operator's.
    project: str = ""
    options: SandboxOptions
    state: SandboxState
    template_id: str
    template_name: str = ""
    # What a resume restores.
    snapshot_id: str
    # The nearest ancestor that users see, and the sandbox that this one is a fork of.
    parent_id: str | None = None
    forked_from: str = ""
    cpus: int
    memory_mb: int
    disk_mb: int
    created_at: datetime
    started_at: datetime
    # When it times out, or when it stopped running. None is never.
    end_at: datetime | None = None
    access_token: str = ""
    traffic_token: str = ""
    machine: MachineRecord | None = None
    # Paused by the node for being idle. Callers see it as running: its timeout holds, and any use wakes it.
    idle: bool = Field(default=False, alias="dozing")
    crash_reason: str = ""
    crash_cause: str = ""
    # The disks as the last crash left them. They are newer than the memory, so they serve a cold start only.
    salvage_id: str | None = None
    warnings: tuple[str, ...] = ()
    # In a cluster: its node, its newest snapshot that is durable there, and when it last went back to one.
    node: str = ""
    stored_id: str = ""
    recovery: str = ""
    main: MainProcess | None = None

    @property
    def is_live(self) -> bool:
        return self.state == "running" or self.idle

    @property
    def status(self) -> Status:
        if self.state != "crashed" and self.main and self.main.status != "running":
            return self.main.status
        return "running" if self.is_live else self.state

    @property
    def is_stopped(self) -> bool:
        """Whether its main process has ended or not begun. It has a machine only for access to its files."""
        return self.status in ("created", "exited")

    @property
    def has_ports_open(self) -> bool:
        """A main process's end closes them, also where a crash was the cause."""
        return not self.main or self.main.status == "running"

    @property
    def cause_of_crash(self) -> str:
        """Empty unless it has crashed. An older node has recorded no cause."""
        return (self.crash_cause or "crashed") if self.state == "crashed" else ""

    @property
    def hostname(self) -> str:
        return (self.main and self.main.spec.hostname) or self.id[:12]

    @property
    def shown_template_id(self) -> str:
        """To E2B's clients a built template has one ID, whichever of its builds a sandbox began from."""
        return str(self.options.extra.get("templateID") or self.template_id)

    @property
    def newest_disk_id(self) -> str:
        """The snapshot with the newest disk that has been saved."""
        return (self.salvage_id if self.state == "crashed" else None) or self.snapshot_id

    @property
    def due_at(self) -> datetime | None:
        """When the node next acts on it by itself: at its timeout, or at the end of its retention."""
        if self.is_live:
            return self.end_at
        retention = self.options.paused_retention
        return self.end_at + timedelta(seconds=retention) if retention and self.end_at else None

    def but(self, **changes: object) -> "Sandbox":
        return self.model_copy(update=changes)

    def name_for_fork(self, child_id: str) -> str:
        """Containers are listed by name, so a named one's forks get names: web-SHORT_ID for web."""
        if not (self.main and self.options.name):
            return ""
        suffix = f"-{child_id[:12]}"
        return self.options.name.removesuffix(f"-{self.id[:12]}")[: NAME_LIMIT - len(suffix)] + suffix

    def with_main_killed(self, reason: str) -> "Sandbox":
        """For a sandbox whose memory is gone."""
        if self.main and self.main.status == "running":
            return self.but(main=self.main.exited(KILLED, error=reason))
        return self

    def crashed(self, reason: str, cause: str) -> "Sandbox":
        return self.with_main_killed(reason).but(
            state="crashed",
            machine=None,
            idle=False,
            crash_reason=reason,
            crash_cause=cause,
            salvage_id=None,
            end_at=now(),
        )


class Event(Record):
    time: datetime
    message: str
