"""What the operator set for all guests of a node: the subnet, and the exceptions to the closed ranges."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network, collapse_addresses
from typing import Self

from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.network.addresses import GUEST_NETWORK, HOST_NAME
from aenv_cli.runtime.network.rules import domain_name

_LOOPBACK = IPv4Network("127.0.0.0/8")
_HOST_SPELLINGS = ("host", "localhost", "127.0.0.1", HOST_NAME)
_FORMS = "write CIDR, ADDRESS:PORT, NAME:PORT or host:PORT, with IPv4 addresses"


@dataclass(frozen=True)
class Policy:
    subnet: IPv4Network
    ranges: tuple[IPv4Network, ...]
    endpoints: frozenset[tuple[IPv4Address, int]]
    names: frozenset[tuple[str, int]]
    host_ports: frozenset[int]

    @classmethod
    def parse(cls, subnet: str, open_to_guests: Sequence[str]) -> Self:
        ranges, endpoints, names, host_ports = [], set(), set(), set()
        for entry in open_to_guests:
            target, colon, port = entry.strip().lower().partition(":")
            network = _network(target)
            if colon and not (port.isascii() and port.isdigit() and len(port) <= 5 and 0 < int(port) < 65536):
                raise _refusal(entry, "its port is not a number from 1 to 65535")
            if colon and target in _HOST_SPELLINGS:
                host_ports.add(int(port))
            elif network and (network.subnet_of(_LOOPBACK) or network.subnet_of(GUEST_NETWORK)):
                raise _refusal(entry, "inside a guest that address means something else")
            elif network and not colon:
                ranges.append(network)
            elif network and "/" not in target:
                endpoints.add((network.network_address, int(port)))
            elif colon and (name := domain_name(target)):
                names.add((name, int(port)))
            else:
                raise _refusal(entry, "it has none of the known forms")
        return cls(
            _subnet(subnet),
            tuple(collapse_addresses(ranges)),
            frozenset(endpoints),
            frozenset(names),
            frozenset(host_ports),
        )

    @property
    def host_address(self) -> IPv4Address:
        """The host's end of every slot's link. Nodes that share a subnet share it too."""
        return self.subnet[1]


def _network(text: str) -> IPv4Network | None:
    with suppress(ValueError):
        return IPv4Network(text, strict=False)
    return None


def _refusal(entry: str, cause: str) -> InvalidInput:
    return InvalidInput(f"cannot open {entry!r} to guests: {cause}", hint=_FORMS)


def _subnet(text: str) -> IPv4Network:
    subnet = _network(text.strip())
    if subnet is None or subnet.prefixlen > 29:
        cause = "it is not an IPv4 range of 8 addresses or more"
    elif any(map(subnet.overlaps, (GUEST_NETWORK, _LOOPBACK, IPv4Network("224.0.0.0/4")))):
        cause = f"it overlaps the guests' own {GUEST_NETWORK}, loopback or multicast"
    else:
        return subnet
    raise InvalidInput(
        f"cannot use {text!r} as the sandboxes' subnet: {cause}",
        hint="choose a private range that this host does not use, such as 10.213.0.0/16",
    )
