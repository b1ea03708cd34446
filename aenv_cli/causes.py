"""Why something went wrong with a sandbox, in words that a program can rely on. docs/errors.md explains each.

A trainer scores what the guest did, repeats what the host spoilt, and mends what it asked for wrongly.
"""

from typing import Literal

Blame = Literal["guest", "host", "caller"]

BLAME: dict[str, Blame] = {
    "guest_panic": "guest",
    "guest_power_off": "guest",
    "guest_reboot": "guest",
    "guest_unresponsive": "guest",
    "guest_disk_full": "guest",
    "guest_exhausted": "guest",
    "guest_tampered": "guest",
    "folder_changed": "guest",
    "vmm_died": "host",
    "vmm_unresponsive": "host",
    "start_failed": "host",
    "storage_died": "host",
    "store_unavailable": "host",
    "host_out_of_memory": "host",
    "host_restarted": "host",
    "node_stopping": "host",
    "node_unreachable": "host",
    "node_lost": "host",
    "moved": "host",
    "crashed": "host",
    "paused": "caller",
    "stopped": "caller",
    "rolled_back": "caller",
    "expired": "caller",
    "removed": "caller",
}
