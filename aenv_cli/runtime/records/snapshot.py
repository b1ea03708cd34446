"""A snapshot's record."""

from typing import Literal

from pydantic import Field

from aenv_cli.registry.manifest import Manifest, Record
from aenv_cli.runtime.projects import current_project

# Users see the first two. A cached one can be made again; an internal one lives while something needs it.
SnapshotKind = Literal["template", "snapshot", "cached", "internal"]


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
