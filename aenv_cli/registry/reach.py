"""The addresses that the node may contact for a project: those that its guests may reach themselves."""

import socket
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address

from aenv_cli.registry.manifest import Record
from aenv_cli.registry.retry import Refused

_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")


class Reach(Record):
    closed: tuple[IPv4Network, ...]
    # The operator's exceptions: ranges, and names or addresses with a port.
    ranges: tuple[IPv4Network, ...] = ()
    endpoints: tuple[tuple[str, int], ...] = ()

    def allows(self, address: IPv4Address | IPv6Address, port: int) -> bool:
        if isinstance(address, IPv6Address):
            address = _embedded(address) or address
        if (str(address), port) in self.endpoints:
            return True
        if isinstance(address, IPv6Address):
            is_open = address in _GLOBAL_UNICAST and address.is_global
        else:
            is_open = any(address in one for one in self.ranges) or not any(
                address in one for one in self.closed
            )
        return is_open and not _is_this_hosts(address)

    def addresses(self, host: str, port: int) -> list[str]:
        """Look a name up. Connect to what this returns, never to the name, which may change its answer."""
        found = [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        is_named = (host.lower(), port) in self.endpoints
        if allowed := [one for one in found if is_named or self.allows(ip_address(one), port)]:
            return allowed
        raise Refused(
            f"a project cannot have the node contact {host}:{port}, which is closed to guests",
            hint="the operator opens it with open_to_guests, or with the grant private-addresses",
        )


def _embedded(address: IPv6Address) -> IPv4Address | None:
    translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
    return address.ipv4_mapped or address.sixtofour or translated


def _is_this_hosts(address: IPv4Address | IPv6Address) -> bool:
    """Guests cannot reach the host at a public address either."""
    import psutil  # The storage process has no other use for it.

    own = (one.address for link in psutil.net_if_addrs().values() for one in link)
    return str(address) in {one.partition("%")[0] for one in own}
