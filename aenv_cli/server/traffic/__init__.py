"""Requests that are meant for a sandbox, not for the node: finding it, the gate, and the proxy."""

from aenv_cli.server.traffic.gate import SandboxTraffic
from aenv_cli.server.traffic.targets import Target, target_of

__all__ = ["SandboxTraffic", "Target", "target_of"]
