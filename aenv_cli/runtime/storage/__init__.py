"""The storage process, which presents layer chains to VMMs, and the node's side of it."""

from aenv_cli.runtime.storage.chains import open_chain
from aenv_cli.runtime.storage.client import Storage, choose_block_device
from aenv_cli.runtime.storage.protocol import Outage, Stats
from aenv_cli.runtime.storage.recovery import layers_by_disk, layers_of_disks, recover_disks, written_bytes

__all__ = [
    "Outage",
    "Stats",
    "Storage",
    "choose_block_device",
    "layers_by_disk",
    "layers_of_disks",
    "open_chain",
    "recover_disks",
    "written_bytes",
]
