"""What the catalog remembers of snapshots and sandboxes."""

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
]
