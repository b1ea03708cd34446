"""What the node answers. Each record keeps the JSON that it was made from, as `raw`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, Self

from aenv_cli.client.main_process import MainInfo
from aenv_cli.client.results import Completed as Completed
from aenv_cli.client.results import Output as Output
from aenv_cli.errors import AenvError, error_class

Json = dict[str, Any]
State = Literal["running", "paused", "crashed", "created", "exited"]
_NEVER = 9999


def error_of(body: Mapping[str, Any]) -> AenvError:
    kind = error_class(body.get("error_code", ""))
    return kind(body["message"], hint=body.get("hint"), cause=body.get("cause"), blame=body.get("blame"))


class Step(NamedTuple):
    """Where a transfer is. Later steps with the same `subject` replace it."""

    subject: str
    action: str
    done: int
    total: int | None


Progress = Callable[[Step], None]


class Port(NamedTuple):
    """A TCP port of the node's host that leads to a port of a sandbox. The `host` port 0 takes a free one."""

    guest: int
    host: int = 0
    address: str = "127.0.0.1"


@dataclass(frozen=True)
class SandboxInfo:
    id: str
    name: str
    state: State
    # Paused by the node for being idle. It counts as running, since any use wakes it.
    idle: bool
    template: str
    cpus: int
    memory_mb: int
    disk_mb: int
    created_at: datetime
    # When it times out, or when it stopped running. None is never.
    end_at: datetime | None
    labels: Mapping[str, str]
    ports: tuple[Port, ...]
    # The nearest snapshot or template above it, and the sandbox that it is a fork of.
    parent_id: str
    forked_from: str
    crash_reason: str
    warnings: tuple[str, ...]
    raw: Json = field(repr=False, compare=False)
    # Why it has crashed, as an error's `cause` and `blame` say it. Empty unless it has.
    cause: str = ""
    blame: str = ""
    # Whether each command is followed by a snapshot.
    record: bool = False
    main: MainInfo | None = None
    # Each path with the name of the volume that is mounted there.
    volumes: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, raw: Json) -> Self:
        end = datetime.fromisoformat(raw["endAt"])
        return cls(
            id=raw["sandboxID"],
            name=raw.get("name", ""),
            state=raw["state"],
            idle=raw["idle"],
            template=raw.get("alias") or raw["templateID"],
            cpus=raw["cpuCount"],
            memory_mb=raw["memoryMB"],
            disk_mb=raw["diskSizeMB"],
            created_at=datetime.fromisoformat(raw["createdAt"]),
            end_at=None if end.year == _NEVER else end,
            labels=raw["metadata"],
            ports=tuple(Port(one["guestPort"], one["hostPort"], one["address"]) for one in raw["ports"]),
            parent_id=raw.get("parentID", ""),
            forked_from=raw.get("forkedFrom", ""),
            crash_reason=raw.get("crashReason", ""),
            warnings=tuple(raw.get("warnings", ())),
            raw=raw,
            cause=raw.get("cause", ""),
            blame=raw.get("blame", ""),
            record=raw.get("record", False),
            main=MainInfo.parse(raw["main"]) if "main" in raw else None,
            volumes={one["path"]: one["name"] for one in raw.get("volumeMounts", ())},
        )


@dataclass(frozen=True)
class Snapshot:
    """A saved sandbox, or a template."""

    id: str
    names: tuple[str, ...]
    kind: Literal["template", "snapshot"]
    cpus: int
    memory_mb: int
    created_at: datetime
    # The bytes that it added to its parent's.
    size: int
    # Whether it would survive a power cut.
    durable: bool
    sandbox_id: str
    parent_id: str
    image: str
    raw: Json = field(repr=False, compare=False)
    labels: Mapping[str, str] = field(default_factory=dict, hash=False)
    # When the node removes it. None is never.
    expires_at: datetime | None = None
    platform: str = "linux/amd64"
    # How many sandboxes it holds, if it is a network's.
    members: int = 0

    @classmethod
    def parse(cls, raw: Json) -> Self:
        return cls(
            id=raw["snapshotID"],
            names=tuple(raw["names"]),
            kind=raw["kind"],
            cpus=raw["cpuCount"],
            memory_mb=raw["memoryMB"],
            created_at=datetime.fromisoformat(raw["createdAt"]),
            size=raw["sizeBytes"],
            durable=raw["durable"],
            sandbox_id=raw.get("sandboxID", ""),
            parent_id=raw.get("parentID", ""),
            image=raw.get("image", ""),
            members=raw.get("members", 0),
            labels=raw.get("labels", {}),
            platform=raw.get("platform", "linux/amd64"),
            expires_at=datetime.fromisoformat(raw["expiresAt"]) if "expiresAt" in raw else None,
            raw=raw,
        )


def reference_of(snapshot: Snapshot | str) -> str:
    return snapshot if isinstance(snapshot, str) else snapshot.id


@dataclass(frozen=True)
class Problem:
    # An unreachable layer may well be whole: its store did not answer, or refused.
    outcome: Literal["repaired", "lost", "unreachable"]
    subject: str
    detail: str
    # What needs it, by name where it has one.
    snapshots: list[str]
    sandboxes: list[str]
    volumes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Checked:
    snapshots: int
    layers: int
    problems: list[Problem]

    @classmethod
    def parse(cls, raw: Json) -> Self:
        problems = [
            Problem(
                one["outcome"],
                one["subject"],
                one["detail"],
                one["snapshots"],
                one["sandboxes"],
                one.get("volumes", []),
            )
            for one in raw["problems"]
        ]
        return cls(raw["snapshots"], raw["layers"], problems)

    @property
    def ok(self) -> bool:
        return all(problem.outcome == "repaired" for problem in self.problems)


class Pushed(NamedTuple):
    layers_uploaded: int
    layers_skipped: int
    bytes_uploaded: int


class Change(NamedTuple):
    path: str
    kind: Literal["added", "changed", "removed"]


class FileEntry(NamedTuple):
    name: str
    kind: Literal["file", "folder", "link", "special"]
    mode: int
    size: int
    mtime_ns: int
    # A link's text.
    target: str

    @classmethod
    def parse(cls, raw: Json) -> "FileEntry":
        return cls(raw["name"], raw["kind"], raw["mode"], raw["size"], raw["mtimeNs"], raw["target"])


class Copied(NamedTuple):
    # Where the source now is.
    path: str
    # Sockets, pipes and devices are left out.
    skipped: list[str]


class LogLine(NamedTuple):
    source: Literal["node", "console"]
    # The console's lines have none.
    time: datetime | None
    message: str
