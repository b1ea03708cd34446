"""The documents that describe an OCI or Docker image."""

import hashlib
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BaseModel, Field, model_validator
from pydantic.alias_generators import to_pascal, to_snake

from aenv_cli.architectures import HOST, Architecture, architecture_named
from aenv_cli.errors import CorruptData, LimitExceeded, NotFound, Unsupported
from aenv_cli.registry.documents import parse
from aenv_cli.registry.manifest import HealthSchedule, ImageConfig, Ranges
from aenv_cli.registry.reference import DIGEST_PATTERN
from aenv_cli.registry.retry import one_line

MAX_IMAGE_LAYERS = 500
MAX_INDEX_DEPTH = 4

IMAGE_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
IMAGE_CONFIG = "application/vnd.oci.image.config.v1+json"
PLAIN_LAYER = "application/vnd.oci.image.layer.v1.tar"
MANIFEST_TYPES = (
    IMAGE_MANIFEST,
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_CONFIG_TYPES = (IMAGE_CONFIG, "application/vnd.docker.container.image.v1+json", "application/octet-stream")
# A field of our own in an image's configuration, which other readers must ignore.
BOOT_READS = "dev.aenv.bootReads"
REBUILD = "build or push the image again"

Digest = Annotated[str, Field(pattern=f"^{DIGEST_PATTERN}$")]


class Document(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        # Go writes null for every empty list and map.
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )


class Platform(Document):
    os: str = "linux"
    architecture: str = "amd64"
    variant: str = ""

    @property
    def name(self) -> str:
        return one_line(f"{self.os}/{self.architecture}")

    @property
    def runs_on(self) -> Architecture | None:
        return architecture_named(self.architecture) if self.os == "linux" else None


class Descriptor(Document):
    mediaType: str = ""
    digest: Digest
    size: int = Field(ge=0, lt=2**63)
    annotations: dict[str, str] = {}
    platform: Platform | None = None


class Manifest(Document):
    """An image's manifest, or an index, which has `manifests`."""

    schemaVersion: int = 2
    mediaType: str = ""
    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] = []


class HealthCheck(Document):
    Test: tuple[str, ...] = ()
    Interval: int = 0
    Timeout: int = 0
    StartPeriod: int = 0
    StartInterval: int = 0
    Retries: int = 0

    @classmethod
    def of(cls, test: tuple[str, ...], schedule: HealthSchedule) -> "HealthCheck":
        return cls(Test=test, **{to_pascal(name): value for name, value in schedule})

    @property
    def schedule(self) -> HealthSchedule:
        return HealthSchedule(**{to_snake(name): value for name, value in self if name != "Test"})


class RunConfig(Document):
    Env: tuple[str, ...] = ()
    WorkingDir: str = ""
    User: str = ""
    Entrypoint: tuple[str, ...] = ()
    Cmd: tuple[str, ...] = ()
    Shell: tuple[str, ...] = ()
    Labels: dict[str, str] = {}
    ExposedPorts: dict[str, object] = {}
    Volumes: dict[str, object] = {}
    StopSignal: str = ""
    Healthcheck: HealthCheck = HealthCheck()
    OnBuild: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: ImageConfig) -> "RunConfig":
        return cls(
            Env=tuple(f"{name}={value}" for name, value in config.env.items()),
            WorkingDir=config.workdir,
            User=config.user,
            Entrypoint=config.entrypoint,
            Cmd=config.cmd,
            Shell=config.shell,
            Labels=config.labels,
            ExposedPorts={port: {} for port in config.exposed_ports},
            Volumes={path: {} for path in config.volumes},
            StopSignal=config.stop_signal,
            Healthcheck=HealthCheck.of(config.healthcheck, config.health_schedule),
            OnBuild=config.on_build,
        )

    def image_config(self) -> ImageConfig:
        settings = (entry.partition("=") for entry in self.Env)
        return ImageConfig(
            env={name: value for name, equals, value in settings if name and equals},
            workdir=self.WorkingDir,
            user=self.User,
            entrypoint=self.Entrypoint,
            cmd=self.Cmd,
            shell=self.Shell,
            labels=self.Labels,
            exposed_ports=tuple(self.ExposedPorts),
            volumes=tuple(self.Volumes),
            stop_signal=self.StopSignal,
            healthcheck=self.Healthcheck.Test,
            health_schedule=self.Healthcheck.schedule,
            on_build=self.OnBuild,
        )


class RootFs(Document):
    diff_ids: list[Digest] = []


class Config(Platform):
    config: RunConfig = RunConfig()
    rootfs: RootFs = RootFs()
    boot_reads: Ranges = Field(default=(), validation_alias=BOOT_READS)


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def chain_ids(diff_ids: list[str]) -> list[str]:
    """Return for each layer the digest that names it together with all that lie below it."""
    chain: list[str] = []
    for diff_id in diff_ids:
        chain.append(digest_of(f"{chain[-1]} {diff_id}".encode()) if chain else diff_id)
    return chain


def find_image(
    name: str, top: bytes, fetch: Callable[[Descriptor], bytes], wanted: Architecture | None = HOST
) -> tuple[Descriptor, list[Descriptor]]:
    """Walk from a manifest or an index to an image, and return its config and layers.

    If any architecture is `wanted`, the host's is preferred.
    """
    for _ in range(MAX_INDEX_DEPTH + 1):
        manifest = parse(Manifest, top, f"the manifest of {name}", hint=REBUILD)
        if manifest.schemaVersion != 2:
            raise Unsupported(f"{name} has a manifest of schema {manifest.schemaVersion}", hint=REBUILD)
        if manifest.manifests is not None:
            top = fetch(_choose_platform(name, manifest.manifests, wanted))
        elif manifest.config and manifest.config.mediaType in _CONFIG_TYPES:
            return manifest.config, manifest.layers
        else:
            raise Unsupported(f"{name} is no container image", hint="it may be a chart or another artifact")
    raise LimitExceeded(f"{name} passes the limit of {MAX_INDEX_DEPTH} nested indexes", hint=REBUILD)


def parse_config(name: str, data: bytes, layer_count: int, wanted: Architecture | None = HOST) -> Config:
    config = parse(Config, data, f"the configuration of {name}", hint=REBUILD)
    if not config.runs_on:
        hint = f"aenv runs images for {' and '.join(one.platform for one in Architecture)}"
        raise Unsupported(f"{name} is built for {config.name}", hint=hint)
    if wanted and config.runs_on != wanted:
        hint = f"--platform {config.runs_on.platform} takes it as it is"
        raise Unsupported(f"{name} is built for {config.name}, not {wanted.platform}", hint=hint)
    if layer_count > MAX_IMAGE_LAYERS:
        raise LimitExceeded(f"{name} passes the limit of {MAX_IMAGE_LAYERS} layers", hint="squash the image")
    if len(config.rootfs.diff_ids) != layer_count:
        message = (
            f"{name} has {layer_count} layers, but its configuration lists {len(config.rootfs.diff_ids)}"
        )
        raise CorruptData(message, hint=REBUILD)
    return config


def _choose_platform(name: str, entries: list[Descriptor], wanted: Architecture | None) -> Descriptor:
    for architecture in [wanted] if wanted else [HOST, *Architecture]:
        if fitting := [one for one in entries if not one.platform or one.platform.runs_on == architecture]:
            break
    else:
        offered = ", ".join(sorted({entry.platform.name for entry in entries if entry.platform})) or "none"
        hint = f"its platforms: {one_line(offered)}"
        raise NotFound(f"{name} has no image for {(wanted or HOST).platform}", hint=hint)
    # The plainest variant runs on any CPU, an emulated one included.
    return min(fitting, key=lambda entry: (0, entry.platform.variant) if entry.platform else (1, ""))
