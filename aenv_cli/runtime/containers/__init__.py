"""Containers: sandboxes that run one main process, and stop when it ends."""

from aenv_cli.runtime.containers.attachment import Attachment
from aenv_cli.runtime.containers.following import Followers
from aenv_cli.runtime.containers.launching import MainLauncher
from aenv_cli.runtime.containers.log import LogEntry
from aenv_cli.runtime.containers.logs import Logs
from aenv_cli.runtime.containers.restarting import Restarter
from aenv_cli.runtime.containers.service import Containers
from aenv_cli.runtime.containers.specs import signal_number
from aenv_cli.runtime.containers.starting import Starts
from aenv_cli.runtime.containers.stopping import Stopper
from aenv_cli.runtime.containers.waiting import Condition, Exit, Waiting

__all__ = [
    "Attachment",
    "Condition",
    "Containers",
    "Exit",
    "Followers",
    "LogEntry",
    "Logs",
    "MainLauncher",
    "Restarter",
    "Starts",
    "Stopper",
    "Waiting",
    "signal_number",
]
