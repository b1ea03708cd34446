"""What has happened: each sandbox's commands, the sandboxes that were removed, and the node's events."""

from aenv_cli.runtime.history.database import HistoryDatabase
from aenv_cli.runtime.history.events import Events, NodeEvent
from aenv_cli.runtime.history.models import Removal, SandboxHistory, Step, Summary, step_name
from aenv_cli.runtime.history.references import StepReferences
from aenv_cli.runtime.history.retention import Retention
from aenv_cli.runtime.history.service import History
from aenv_cli.runtime.history.snapshots import StepSnapshots
from aenv_cli.runtime.history.transitions import publish_change

__all__ = [
    "Events",
    "History",
    "HistoryDatabase",
    "NodeEvent",
    "Removal",
    "Retention",
    "SandboxHistory",
    "Step",
    "StepReferences",
    "StepSnapshots",
    "Summary",
    "publish_change",
    "step_name",
]
