"""What a snapshot consists of. The catalog and the stores keep the same manifest."""

import itertools
from collections.abc import Callable
from datetime import datetime
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, NonNegativeInt, field_serializer

from aenv_cli.architectures import Architecture
from aenv_cli.errors import InvalidInput

# Both end up in file names and object keys, and a manifest may come from anywhere.
LayerId = Annotated[str, Field(pattern=r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")]
SnapshotId = Annotated[str, Field(pattern=r"^[0-9a-z]{8,64}$")]

# Neighbouring layers of a chain, lowest first.
Run = tuple[str, ...]
# The offset and the length of each.
Ranges = tuple[tuple[NonNegativeInt, NonNegativeInt], ...]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


class LayerChain(Record):
    """A virtual disk or a guest's RAM: a chain of layers, lowest first."""

    size: int = Field(gt=0)
    layers: tuple[LayerId, ...] = ()

    def begins_with(self, other: "LayerChain") -> bool:
        return self.layers[: len(other.layers)] == other.layers

    def with_merge(self, run: Run, merged: str) -> "LayerChain":
        """Put one layer in the place of a run, if this chain has all of it."""
        if run[0] in self.layers:
            start = self.layers.index(run[0])
            if self.layers[start : start + len(run)] == run:
                return LayerChain(
                    size=self.size, layers=(*self.layers[:start], merged, *self.layers[start + len(run) :])
                )
        return self


class HeldVolume(Record):
    """The block volume whose content a drive holds."""

    id: str = Field(max_length=64)
    # The volume that its line of copies began with, and the lease that it had when the drive was filled.
    origin: str = Field(max_length=64)
    lease: str = Field(max_length=64)
    mode: Literal["exclusive", "ro"]
    size_mb: int
    labels: dict[str, str] = {}
    # How it is mounted. The drive itself is writable, so that a reader can replay a journal in private.
    read_only: bool = False
    seed: bool = False


class Drive(Record):
    """A disk beside the root disk. One without a mount path is kept empty for a volume."""

    name: str
    mount_path: str
    read_only: bool = False
    sub_path: str = ""
    volume: LayerChain
    # An older node drops this field, and takes the drive for a plain one with the same content.
    holds: HeldVolume | None = None


class HealthSchedule(Record):
    """The durations are in nanoseconds. Zero leaves a setting at Docker's default."""

    interval: int = 0
    timeout: int = 0
    start_period: int = 0
    start_interval: int = 0
    retries: int = 0


class ImageConfig(Record):
    """How commands run. It comes from the OCI image and from build steps."""

    env: dict[str, str] = {}
    workdir: str = ""
    user: str = ""
    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] = ()
    shell: tuple[str, ...] = ()
    labels: dict[str, str] = {}
    exposed_ports: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()
    stop_signal: str = ""
    healthcheck: tuple[str, ...] = ()
    # aenv 0.1.0 drops this field.
    health_schedule: HealthSchedule = HealthSchedule()
    # The instructions that a Dockerfile which starts from this runs first.
    on_build: tuple[str, ...] = ()


class Platform(Record):
    """What saved a guest's memory, and so what can restore it."""

    vmm: str
    version: str
    # The VMM's own name for the layout of its saved state.
    state_format: str
    accelerator: str
    cpu: str
    # Its instruction sets, apart by spaces. Empty where a CPU model or template fixes them, or none is known.
    cpu_features: str = ""
    architecture: Architecture = Architecture.AMD64


class Prefetch(Record):
    """What a restore reads first."""

    disk: Ranges = ()
    memory: Ranges = ()


class Frozen(Record):
    """A running guest, stopped. A snapshot without it can only boot from its disk."""

    platform: Platform
    memory: LayerChain
    device_state: bytes
    prefetch: Prefetch | None = None
    # What the guest's DNS caches may hold, so that egress rules by domain let those addresses through.
    learnt_addresses: dict[str, tuple[str, ...]] = {}
    # Whether its drives were empty when it was saved, so that a restore has to mount their volumes.
    awaits_volumes: bool = False
    # The guest's addresses on private networks. A restore elsewhere must take them away.
    private_addresses: tuple[str, ...] = ()


class Origin(Record):
    """A template as it was before any sandbox ran on it. Its layers are the lowest of its descendants'."""

    disk: LayerChain


class Manifest(Record):
    version: Literal[1, 2] = 1
    id: SnapshotId
    parent: SnapshotId | None = None
    created: datetime
    # The image that the lineage began with, and the digest that it had then.
    image: str = ""
    image_digest: str = ""
    config: ImageConfig = ImageConfig()
    cpus: int = Field(ge=1)
    memory_mb: int = Field(ge=1)
    # The image's own init, such as /sbin/init, where one runs.
    init: str = ""
    start_cmd: str = ""
    ready_cmd: str = ""
    disk: LayerChain
    # What a boot has read of that disk, as a hint for the next one.
    boot_reads: Ranges = ()
    drives: tuple[Drive, ...] = ()
    # False where the disk alone lacks writes that only the guest's memory held.
    disk_synced: bool = True
    frozen: Frozen | None = None
    # The template that it descends from. aenv 0.1.0 drops this field and those below.
    origin: Origin | None = None
    # A user's marks on this one snapshot, apart from the image's labels.
    labels: dict[str, str] = {}
    expires_at: AwareDatetime | None = None
    # Its sandbox's main process and newest logs, as the runtime writes them.
    main: str = ""
    architecture: Architecture = Architecture.AMD64
    # A snapshot of private networks has no machine of its own: it holds its members', and the networks as
    # the runtime writes them.
    members: tuple["Manifest", ...] = ()
    networks: str = ""

    @field_serializer("version")
    def _oldest_reader(self, _: int) -> int:
        """A release that knows only version 1 drops later fields, so it must refuse what needs them."""
        return 1 if not self.members and self.architecture == Architecture.AMD64 else 2

    def check_is_one_machine(self, label: str) -> None:
        if self.members:
            raise InvalidInput(
                f"{label} is the snapshot of a network, and not of one sandbox",
                hint=f"`aenv network start {label}` starts it; it can be pushed only to a store",
            )

    def successor(self, snapshot_id: str, created: datetime, **changes: object) -> Self:
        fresh = {"id": snapshot_id, "created": created, "labels": {}, "expires_at": None, "main": ""}
        return self.model_copy(update=fresh | changes)

    def without_volumes(self) -> Self:
        """For a manifest that has no memory."""
        drives = tuple(drive for drive in self.drives if drive.mount_path and not drive.holds)
        return self.model_copy(update={"drives": drives})

    def as_origin(self) -> Self:
        """Make this the template that its descendants remember."""
        return self.model_copy(update={"origin": Origin(disk=self.disk)})

    def map_chains(self, change: Callable[[LayerChain], LayerChain]) -> Self:
        """Change each chain, in the order of `chains`."""
        disk = change(self.disk)
        drives = tuple(drive.model_copy(update={"volume": change(drive.volume)}) for drive in self.drives)
        frozen = self.frozen and self.frozen.model_copy(update={"memory": change(self.frozen.memory)})
        members = tuple(member.map_chains(change) for member in self.members)
        return self.model_copy(update={"disk": disk, "drives": drives, "frozen": frozen, "members": members})

    def added_to(self, earlier: "Manifest") -> list[str]:
        """Return the layers that an earlier snapshot lacks. It is quick if they lie on top of its own."""
        pairs = list(zip(self.chains, earlier.chains, strict=False))
        if len(pairs) == len(self.chains) and all(new.begins_with(old) for new, old in pairs):
            return [layer for new, old in pairs for layer in new.layers[len(old.layers) :]]
        return list(set(self.layers).difference(earlier.layers))

    @property
    def chains(self) -> list[LayerChain]:
        memory = [self.frozen.memory] if self.frozen else []
        members = (chain for member in self.members for chain in member.chains)
        return [self.disk, *(drive.volume for drive in self.drives), *memory, *members]

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(itertools.chain(*(chain.layers for chain in self.chains))))
