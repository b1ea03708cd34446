"""Templates and their builds in E2B's shapes."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

from aenv_cli.runtime.build import Build, BuildStatus
from aenv_cli.runtime.build.names import DEFAULT_TAG, split_tag
from aenv_cli.runtime.build.tags import template_not_found
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Snapshot
from aenv_cli.runtime.templates.builtin import BUILTINS
from aenv_cli.server.views import ENVD_VERSION, Wire


class BuildSummary(Wire):
    build_id: str
    status: BuildStatus
    created_at: datetime
    updated_at: datetime
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    envd_version: str
    tags: list[str]


class TemplateInfo(Wire):
    """The fields of all the routes that describe a template."""

    template_id: str
    build_id: str
    build_status: BuildStatus
    build_count: int
    names: list[str]
    aliases: list[str]
    cpu_count: int
    memory_mb: int
    disk_size_mb: int
    envd_version: str
    created_at: datetime
    updated_at: datetime
    public: bool
    is_default: bool
    created_by: None
    last_spawned_at: None
    spawn_count: int
    default_build: BuildSummary | None = None
    builds: list[BuildSummary] | None = None


@dataclass(frozen=True)
class Family:
    """What E2B calls a template: a name with its tags and its builds."""

    name: str
    tags: dict[str, Snapshot]
    # Newest first. What was pulled or taken counts as one build.
    builds: list[Build]
    is_shared: bool
    # Those of its current snapshot that are not its own: a pull under a new name may find a template again.
    other_names: tuple[str, ...] = ()

    @classmethod
    def named(cls, node: Node, name: str) -> Self:
        tags, builds = node.tags.of(name), node.builds.of_name(name)
        made = {build.snapshot_id for build in builds}
        others = {snapshot.id: snapshot for snapshot in tags.values() if snapshot.id not in made}
        builds += [_as_build(node, name, snapshot) for snapshot in others.values()]
        builds.sort(key=lambda build: (build.created_at, build.id), reverse=True)
        return cls(name, tags, builds, any(map(node.projects.shares, tags.values())))

    @classmethod
    def find(cls, node: Node, reference: str) -> Self:
        family = cls.named(node, node.tags.split(reference)[0])
        if not family.builds:
            raise template_not_found(reference)
        return family

    @classmethod
    def of(cls, node: Node, snapshot: Snapshot) -> Self:
        """Return the family under which a listing shows a snapshot, so that each of its names appears."""
        build = node.builds.that_made(snapshot.id)
        others = tuple(name for name in snapshot.names if not build or split_tag(name)[0] != build.name)
        if build and others != snapshot.names:
            family = cls.named(node, build.name)
            if not others or (family.current and family.current.id == snapshot.id):
                return replace(family, other_names=others)
        return cls.named(node, snapshot.id)

    @property
    def current(self) -> Snapshot | None:
        """What the default tag stands for, else the newest of the tags."""
        newest = max(self.tags.values(), key=lambda snapshot: snapshot.manifest.created, default=None)
        return self.tags.get(DEFAULT_TAG, newest)

    def summary(self, build: Build) -> BuildSummary:
        held = {tag: snapshot for tag, snapshot in self.tags.items() if snapshot.id == build.snapshot_id}
        return BuildSummary(
            build_id=build.id,
            status=build.status,
            created_at=build.created_at,
            updated_at=build.updated_at,
            cpu_count=build.cpus,
            memory_mb=build.memory_mb,
            disk_size_mb=max((snapshot.manifest.disk.size >> 20 for snapshot in held.values()), default=0),
            envd_version=ENVD_VERSION,
            tags=list(held),
        )

    @property
    def main_build(self) -> Build:
        current = self.current
        return next((one for one in self.builds if current and one.snapshot_id == current.id), self.builds[0])

    def info(self) -> TemplateInfo:
        current, summary = self.current, self.summary(self.main_build)
        names = [] if not current else list(current.names) if self.name == current.id else [self.name]
        names += self.other_names
        info = TemplateInfo(
            template_id=self.main_build.template_id,
            build_id=summary.build_id,
            build_status=summary.status,
            build_count=len(self.builds),
            names=names,
            aliases=names,
            cpu_count=summary.cpu_count,
            memory_mb=summary.memory_mb,
            disk_size_mb=summary.disk_size_mb,
            envd_version=ENVD_VERSION,
            created_at=self.builds[-1].created_at,
            updated_at=self.builds[0].updated_at,
            public=self.is_shared,
            is_default=any(name in BUILTINS for name in names),
            created_by=None,
            last_spawned_at=None,
            spawn_count=0,
        )
        if DEFAULT_TAG in self.tags:
            info.default_build = summary
        return info


def _as_build(node: Node, name: str, snapshot: Snapshot) -> Build:
    manifest = snapshot.manifest
    return Build(
        id=node.tags.build_id_of(snapshot),
        template_id=node.tags.template_id_of(snapshot),
        name=name,
        tags=(),
        status="ready",
        created_at=manifest.created,
        updated_at=manifest.created,
        cpus=manifest.cpus,
        memory_mb=manifest.memory_mb,
        snapshot_id=snapshot.id,
    )
