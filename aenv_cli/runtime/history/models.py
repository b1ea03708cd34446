"""A sandbox's history, as it is stored and as it travels to another node."""

from datetime import datetime

from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.records import Sandbox, now


def step_name(sandbox_id: str, number: int | str) -> str:
    """The name of the snapshot that follows a step."""
    return f"{sandbox_id}@{number}"


class Step(Record):
    """One command. A sandbox's steps count from 1, in the order in which they began."""

    number: int
    command_id: str
    command: str
    session: str = ""
    started_at: datetime
    # Both are None until somebody has seen the command end.
    seconds: float | None = None
    status: int | None = None
    # How it ended, or else `running`, `detached`, or what cut it off.
    cause: str
    snapshot: str = ""
    # Why a sandbox that records has no snapshot of this step.
    snapshot_error: str = ""


class Summary(Record):
    """What a sandbox was made of, which outlasts its record."""

    template_id: str
    template_name: str
    started_at: datetime
    cpus: int
    memory_mb: int
    disk_mb: int

    @classmethod
    def of(cls, sandbox: Sandbox) -> "Summary":
        return cls(
            template_id=sandbox.shown_template_id,
            template_name=sandbox.template_name,
            started_at=sandbox.started_at,
            cpus=sandbox.cpus,
            memory_mb=sandbox.memory_mb,
            disk_mb=sandbox.disk_mb,
        )


class Removal(Record):
    sandbox_id: str
    name: str = ""
    time: datetime
    cause: str
    project: str = ""
    # An older node has noted none.
    summary: Summary | None = None

    @classmethod
    def of(cls, sandbox: Sandbox, cause: str) -> "Removal":
        return cls(
            sandbox_id=sandbox.id,
            name=sandbox.options.name,
            time=now(),
            cause=cause,
            project=sandbox.project,
            summary=Summary.of(sandbox),
        )


class SandboxHistory(Record):
    sandbox_id: str
    name: str = ""
    steps: tuple[Step, ...] = ()
    next_step: int = 1
    # In words, which steps are not among them, and why.
    missing: str = ""
    removal: Removal | None = None
