"""Private networks: sandboxes that reach each other by name, and that are captured as one."""

from aenv_cli.runtime.private_networks.models import Join, PrivateNetwork
from aenv_cli.runtime.private_networks.service import Networks

__all__ = ["Join", "Networks", "PrivateNetwork"]
