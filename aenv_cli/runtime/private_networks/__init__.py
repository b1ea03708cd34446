"""Private networks: sandboxes that reach each other by name, and that are captured as one."""

from aenv_cli.runtime.private_networks.captures import NetworkCaptures
from aenv_cli.runtime.private_networks.copies import Copies, PlaceCopies, StartCopies, place_here
from aenv_cli.runtime.private_networks.directory import CatalogDirectory, NetworkDirectory
from aenv_cli.runtime.private_networks.groups import Groups
from aenv_cli.runtime.private_networks.models import Copy, Join, PrivateNetwork
from aenv_cli.runtime.private_networks.service import Networks
from aenv_cli.runtime.private_networks.upkeep import Upkeep

__all__ = [
    "CatalogDirectory",
    "Copies",
    "Copy",
    "Groups",
    "Join",
    "NetworkCaptures",
    "NetworkDirectory",
    "Networks",
    "PlaceCopies",
    "PrivateNetwork",
    "StartCopies",
    "Upkeep",
    "place_here",
]
