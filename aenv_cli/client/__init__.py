"""The typed Python API. It speaks HTTP to a node: this home's, started on first use, or a remote one."""

from importlib import import_module
from typing import TYPE_CHECKING

from aenv_cli.client.client import Client
from aenv_cli.client.egress import EgressEntry
from aenv_cli.client.experiments import Purged, StoredSnapshot
from aenv_cli.client.files import Files
from aenv_cli.client.grading import Graded
from aenv_cli.client.history import Event, History, HistoryStep
from aenv_cli.client.main_process import Exit, Main, MainInfo, OutputLine
from aenv_cli.client.models import Change, FileEntry, Port, SandboxInfo, Snapshot, Step
from aenv_cli.client.process import CommandFailed, Process
from aenv_cli.client.results import Completed, Cut, Output, ProcessInfo
from aenv_cli.client.sandbox import ForkFailed, Sandbox, Sandboxes
from aenv_cli.client.sessions import Session, SessionInfo

if TYPE_CHECKING:
    from aenv_cli.client.aio import AsyncClient, AsyncSandbox, AsyncSession
    from aenv_cli.client.networks import CopyFailed, Member, Network
    from aenv_cli.client.secrets import SecretInfo
    from aenv_cli.client.volumes import Mount, Volume
else:
    _LAZY = {"Mount": "volumes", "Volume": "volumes", "SecretInfo": "secrets"}
    _LAZY |= dict.fromkeys(("CopyFailed", "Member", "Network"), "networks")

    def __getattr__(name):
        # Most commands have no use for these modules, and asyncio is slow to import.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY.get(name, 'aio')}"), name)


__all__ = [
    "AsyncClient",
    "AsyncSandbox",
    "AsyncSession",
    "Change",
    "Client",
    "CommandFailed",
    "Completed",
    "CopyFailed",
    "Cut",
    "EgressEntry",
    "Event",
    "Exit",
    "FileEntry",
    "Files",
    "ForkFailed",
    "Graded",
    "History",
    "HistoryStep",
    "Main",
    "MainInfo",
    "Member",
    "Mount",
    "Network",
    "Output",
    "OutputLine",
    "Port",
    "Process",
    "ProcessInfo",
    "Purged",
    "Sandbox",
    "SandboxInfo",
    "Sandboxes",
    "SecretInfo",
    "Session",
    "SessionInfo",
    "Snapshot",
    "Step",
    "StoredSnapshot",
    "Volume",
]
