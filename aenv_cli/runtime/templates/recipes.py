"""What a caller asks a template to be made of, and the limits of that."""

from dataclasses import dataclass, field

from aenv_cli.architectures import Architecture
from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.records import Snapshot
from aenv_cli.runtime.templates.baking import Readiness

CPU_RANGE = (1, 32)
MEMORY_MB_RANGE = (128, 1 << 20)
DISK_MB_RANGE = (256, 4 << 20)
DRIVE_LIMIT = 8


@dataclass(frozen=True)
class Shape:
    """A machine's size and kind. What is left unset stays as the snapshot or the settings have it."""

    cpus: int = 0
    memory_mb: int = 0
    disk_mb: int = 0
    init: str = ""
    architecture: Architecture | None = None

    def __post_init__(self) -> None:
        for what, value, (least, most) in (
            ("vCPUs", self.cpus, CPU_RANGE),
            ("MiB of memory", self.memory_mb, MEMORY_MB_RANGE),
            ("MiB of disk", self.disk_mb, DISK_MB_RANGE),
        ):
            if value and not least <= value <= most:
                raise InvalidInput(f"a sandbox cannot have {value} {what}", hint=f"give {least} to {most}")


@dataclass(frozen=True)
class Recipe:
    source: str
    shape: Shape = field(default_factory=Shape)
    start_cmd: str = ""
    ready_cmd: str = ""
    readiness: Readiness = field(default_factory=Readiness)
    eager: bool = False


@dataclass(frozen=True)
class DriveRequest:
    name: str
    source: str
    mount_path: str
    read_only: bool = True
    sub_path: str = ""
    disk_mb: int = 0


def recipe_of(template: Snapshot, source: str) -> Recipe:
    manifest = template.manifest
    shape = Shape(
        manifest.cpus, manifest.memory_mb, manifest.disk.size >> 20, manifest.init, manifest.architecture
    )
    return Recipe(source, shape, manifest.start_cmd, manifest.ready_cmd)
