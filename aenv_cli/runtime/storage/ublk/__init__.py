"""Disks as ublk block devices, on hosts that have them."""

from aenv_cli.runtime.storage.ublk.server import UblkServer, obstacle, remove_devices

__all__ = ["UblkServer", "obstacle", "remove_devices"]
