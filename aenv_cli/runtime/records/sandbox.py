"""A sandbox's record."""

from datetime import datetime, timedelta
from typing import Literal, get_args

from pydantic import ConfigDict, Field

from aenv_cli.registry.manifest import Platform, Record
from aenv_cli.runtime.records.identifiers import NAME_LIMIT, now
from aenv_cli.runtime.records.main_process import KILLED, MainProcess
from aenv_cli.runtime.records.options import SandboxOptions

SandboxState = Literal["running", "paused", "crashed"]
STATES: tuple[SandboxState, ...] = get_args(SandboxState)
# What callers see. The state is only the machine's, and a stopped sandbox is stored as a paused one.
Status = Literal["created", "running", "paused", "exited", "crashed"]
# As a node counts its sandboxes.
CountedState = SandboxState | Literal["stopped"]
COUNTED_STATES: tuple[CountedState, ...] = (*STATES, "stopped")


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
