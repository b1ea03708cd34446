"""What the catalog remembers of snapshots and sandboxes."""

from aenv_cli.runtime.records.compose import COMPOSE_PROJECT, COMPOSE_REPLACES, without_compose_labels
from aenv_cli.runtime.records.identifiers import (
    NAME_LIMIT,
    check_name,
    has_labels,
    is_id,
    is_token,
    long_id,
    new_id,
    new_token,
    now,
    shortened,
)
from aenv_cli.runtime.records.main_process import (
    KILLED,
    GuestSettings,
    Health,
    HealthCheck,
    HealthResult,
    MainProcess,
    MainSpec,
)
from aenv_cli.runtime.records.named import NamedRecord
from aenv_cli.runtime.records.options import Membership, Mount, PublishedPort, SandboxOptions
from aenv_cli.runtime.records.sandbox import (
    COUNTED_STATES,
    STATES,
    CountedState,
    Event,
    MachineRecord,
    Sandbox,
    SandboxState,
    Status,
)
from aenv_cli.runtime.records.snapshot import Snapshot, SnapshotKind

__all__ = [
    "COMPOSE_PROJECT",
    "COMPOSE_REPLACES",
    "COUNTED_STATES",
    "KILLED",
    "NAME_LIMIT",
    "STATES",
    "CountedState",
    "Event",
    "GuestSettings",
    "Health",
    "HealthCheck",
    "HealthResult",
    "MachineRecord",
    "MainProcess",
    "MainSpec",
    "Membership",
    "Mount",
    "NamedRecord",
    "PublishedPort",
    "Sandbox",
    "SandboxOptions",
    "SandboxState",
    "Snapshot",
    "SnapshotKind",
    "Status",
    "check_name",
    "has_labels",
    "is_id",
    "is_token",
    "long_id",
    "new_id",
    "new_token",
    "now",
    "shortened",
    "without_compose_labels",
]
