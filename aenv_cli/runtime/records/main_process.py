"""The record of a sandbox's main process."""

from datetime import datetime
from typing import Literal

from pydantic import JsonValue

from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.records.identifiers import now

# The exit status of a process that SIGKILL ended, or that ended with its machine.
KILLED = 137


class HealthCheck(Record):
    """A command that tells whether a main process works. Times are seconds."""

    argv: tuple[str, ...]
    interval: float = 30.0
    timeout: float = 30.0
    # How many failures in a row make it unhealthy. Those of the start period do not count.
    retries: int = 3
    start_period: float = 0.0
    start_interval: float = 5.0


class HealthResult(Record):
    started_at: datetime
    finished_at: datetime
    exit_code: int
    output: str


class Health(Record):
    status: Literal["starting", "healthy", "unhealthy"] = "starting"
    failures: int = 0
    results: tuple[HealthResult, ...] = ()


class GuestSettings(Record):
    """What is set in the guest before a main process starts. It holds for all the sandbox's commands."""

    # Each name with its address.
    hosts: tuple[tuple[str, str], ...] = ()
    nameservers: tuple[str, ...] = ()
    dns_search: tuple[str, ...] = ()
    dns_options: tuple[str, ...] = ()
    shm_size: int = 0
    # Each folder with the options of its mount.
    tmpfs: dict[str, tuple[str, ...]] = {}
    sysctls: dict[str, str] = {}
    # Each resource with its soft and its hard limit. Resources and capabilities go by their numbers in Linux.
    ulimits: tuple[tuple[int, int, int], ...] = ()
    dropped_capabilities: tuple[int, ...] = ()
    no_new_privileges: bool = False
    # Beside the user's own, by name or number.
    groups: tuple[str, ...] = ()


class MainSpec(Record):
    """What a caller chooses about a main process."""

    argv: tuple[str, ...]
    # Empty for the image's. They are also the defaults of the sandbox's other commands.
    cwd: str = ""
    user: str = ""
    hostname: str = ""
    tty: bool = False
    # Columns and rows, until a caller changes them.
    terminal_size: tuple[int, int] = (80, 24)
    stdin: bool = False
    # Whether the input ends with that of the first caller who attaches.
    stdin_once: bool = False
    auto_remove: bool = False
    # After which ends it starts again, and how often after a failure; 0 is no limit.
    restart: Literal["no", "on-failure", "always"] = "no"
    restart_limit: int = 0
    stop_signal: int = 15
    # Seconds from that signal to the kill; None is never.
    stop_timeout: float | None = 10.0
    # For all the sandbox's commands together: bytes, cores and tasks. 0 is no limit.
    memory_limit: int = 0
    cpu_limit: float = 0.0
    pids_limit: int = 0
    health: HealthCheck | None = None
    guest: GuestSettings = GuestSettings()
    # Settings that only the API's own layer acts on.
    extra: dict[str, JsonValue] = {}


class MainProcess(Record):
    """The process whose end stops its sandbox, as of its latest run."""

    spec: MainSpec
    status: Literal["created", "running", "exited"] = "created"
    # How often it has been started, or has failed to start.
    runs: int = 0
    # How often its policy has started it since a caller did, and whether that is over until one does again.
    restarts: int = 0
    is_halted: bool = False
    # How often its logs have been replaced by those of a snapshot.
    rewinds: int = 0
    pid: int = 0
    # What the guest's agent knows it by.
    command_id: str = ""
    exit_code: int = 0
    oom_killed: bool = False
    error: str = ""
    started_at: datetime | None = None
    finished_at: datetime | None = None
    health: Health | None = None

    @property
    def awaits_restart(self) -> bool:
        if self.status != "exited" or self.is_halted or 0 < self.spec.restart_limit <= self.restarts:
            return False
        return self.spec.restart == "always" or (self.spec.restart == "on-failure" and self.exit_code != 0)

    def exited(self, code: int, *, oom_killed: bool = False, error: str = "") -> "MainProcess":
        return self.but(
            status="exited", pid=0, exit_code=code, oom_killed=oom_killed, error=error, finished_at=now()
        )
