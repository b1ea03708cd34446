"""The typed Python API. It speaks HTTP to a node: this home's, started on first use, or a remote one."""

from aenv_cli.client.client import Client
from aenv_cli.client.models import Completed, Output, Pushed, SandboxInfo, Snapshot, Step
from aenv_cli.client.process import CommandFailed, Process
from aenv_cli.client.sandbox import ForkFailed, Sandbox, Sandboxes

__all__ = [
    "Client",
    "CommandFailed",
    "Completed",
    "ForkFailed",
    "Output",
    "Process",
    "Pushed",
    "Sandbox",
    "SandboxInfo",
    "Sandboxes",
    "Snapshot",
    "Step",
]
