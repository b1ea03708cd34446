"""The addresses that every guest has, and those that none may reach.

A guest's addresses live in its memory snapshot, so they never change. They equal those of QEMU's
user-mode network, so that one snapshot runs on either kind.
"""

from ipaddress import IPv4Network

GUEST_ADDRESS = "10.0.2.15"
GUEST_PREFIX = 24
GUEST_MAC = "52:54:00:12:34:56"
GUEST_NETWORK = IPv4Network((GUEST_ADDRESS, GUEST_PREFIX), strict=False)
GATEWAY = "10.0.2.2"
GATEWAY_MAC = "52:55:0a:00:02:02"
NAMESERVER = "10.0.2.3"
NAMESERVER_MAC = "52:55:0a:00:02:03"
# Resolves to GATEWAY, where the host's opened ports are.
HOST_NAME = "host.aenv.internal"

TAP_NAME = "tap0"
UPLINK_NAME = "uplink"
# Starts the names of a slot's links to the routers of private networks.
PEER_PREFIX = "peer"
# Starts the name of every link and table that any node makes on the host.
NAME_PREFIX = "aenv"

USER_NETDEV_OPTIONS = f"net={GUEST_NETWORK},host={GATEWAY},dns={NAMESERVER},ipv6=off"

CLOSED_RANGES = tuple(
    IPv4Network(text)
    for text in (
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10",
        "127.0.0.0/8",
        "168.63.129.16/32",  # Azure's host services: a public number that acts as a link-local one.
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "224.0.0.0/3",
    )
)
