"""Choosing and checking the subnets of networks, and the addresses and names of their members."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from itertools import combinations

from aenv_cli.errors import Conflict, InvalidInput, LimitExceeded
from aenv_cli.runtime.network.addresses import GUEST_NETWORK
from aenv_cli.runtime.network.rules import MAX_NAME_LENGTH
from aenv_cli.runtime.private_networks.models import PrivateNetwork
from aenv_cli.runtime.records import Membership

MEMBER_LIMIT = 64
# Of one sandbox. guest/network.c has the same number.
NETWORK_LIMIT = 8
ALIAS_LIMIT = 64

_POOL = IPv4Network("10.89.0.0/16")
_PREFIXES = range(8, 30)
_RESERVED = (GUEST_NETWORK, *map(IPv4Network, ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3")))
_ALIAS = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*", re.ASCII)


def choose_subnet(others: Iterable[PrivateNetwork]) -> IPv4Network:
    """Networks may share a subnet. They differ where they can, so that one sandbox can join several."""
    users = Counter(network.subnet for network in others)
    return min(_POOL.subnets(new_prefix=24), key=users.__getitem__)


def parse_subnet(text: str, slots: str) -> IPv4Network:
    """`slots` is the node's setting `subnet`."""
    try:
        subnet = IPv4Network(text.strip())
    except ValueError:
        cause = "it is not an IPv4 range"
    else:
        if subnet.prefixlen not in _PREFIXES:
            cause = f"its prefix is not from /{_PREFIXES[0]} to /{_PREFIXES[-1]}"
        elif taken := next(filter(subnet.overlaps, (*_RESERVED, IPv4Network(slots.strip(), False))), None):
            cause = f"it overlaps {taken}, which has another use"
        else:
            return subnet
    raise InvalidInput(
        f"cannot use {text[:80]!r} as a network's subnet: {cause}", hint="give a range such as 172.28.0.0/24"
    )


def choose_address(network: PrivateNetwork, wanted: str, taken: Collection[IPv4Address]) -> IPv4Interface:
    subnet = network.subnet
    if len(taken) >= min(MEMBER_LIMIT, subnet.num_addresses - 3):
        raise LimitExceeded(
            f"network {network.label} is full: it has {len(taken)} members", hint="remove some of them"
        )
    if not wanted:
        free = (one for one in subnet.hosts() if one != network.gateway and one not in taken)
        return IPv4Interface((next(free), subnet.prefixlen))
    try:
        address = IPv4Address(wanted.strip())
    except ValueError:
        raise InvalidInput(f"{wanted[:80]!r} is not an IPv4 address") from None
    if not network.gateway < address < subnet.broadcast_address:
        raise InvalidInput(
            f"network {network.label} has no address {address}",
            hint=f"take one from {subnet[2]} to {subnet[-2]}",
        )
    if address in taken:
        raise Conflict(f"a member of network {network.label} has the address {address}", hint="take another")
    return IPv4Interface((address, subnet.prefixlen))


def check_aliases(aliases: Sequence[str]) -> None:
    if len(aliases) > ALIAS_LIMIT:
        raise LimitExceeded(f"a member has at most {ALIAS_LIMIT} aliases on a network")
    for alias in aliases:
        if len(alias) > MAX_NAME_LENGTH or not _ALIAS.fullmatch(alias):
            raise InvalidInput(
                f"{alias[:80]!r} cannot be an alias",
                hint="use ASCII letters, digits, _ and -, in parts of up to 63 with dots between them",
            )


def check_together(memberships: Sequence[Membership]) -> None:
    """Refuse networks that one guest cannot be on at once."""
    if len(memberships) > NETWORK_LIMIT:
        raise LimitExceeded(f"a sandbox is on at most {NETWORK_LIMIT} networks")
    for one, other in combinations(memberships, 2):
        if one.network_id == other.network_id:
            raise Conflict(f"the sandbox is on network {one.network_name} already")
        if one.address.network.overlaps(other.address.network):
            raise Conflict(
                f"a sandbox cannot be on both {one.network_name} and {other.network_name}: "
                f"their subnets overlap at {one.address.network}",
                hint="create one of them with another --subnet",
            )
