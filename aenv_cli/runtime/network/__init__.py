"""The sandboxes' network: a namespace, a TAP device, NAT, DNS and egress rules for each."""

from aenv_cli.runtime.network.addresses import (
    GATEWAY,
    GUEST_ADDRESS,
    GUEST_MAC,
    GUEST_PREFIX,
    HOST_NAME,
    NAMESERVER,
    TAP_NAME,
    USER_NETDEV_OPTIONS,
)
from aenv_cli.runtime.network.network import Link, Network, probe
from aenv_cli.runtime.network.private import Peering
from aenv_cli.runtime.network.rules import EgressRules

__all__ = [
    "GATEWAY",
    "GUEST_ADDRESS",
    "GUEST_MAC",
    "GUEST_PREFIX",
    "HOST_NAME",
    "NAMESERVER",
    "TAP_NAME",
    "USER_NETDEV_OPTIONS",
    "EgressRules",
    "Link",
    "Network",
    "Peering",
    "probe",
]
