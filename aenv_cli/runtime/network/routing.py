"""The links, addresses and routes that make a slot and a router. The structures are linux/rtnetlink.h's."""

import socket
import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network

from aenv_cli.runtime.network.netlink import CREATE, EXCLUSIVE, REPLACE, Netlink, attribute, attributes

_NEW_LINK, _NEW_ADDRESS, _NEW_ROUTE, _NEW_NEIGHBOUR = 16, 20, 24, 28
_DELETE_LINK, _DELETE_ROUTE, _GET_ROUTE = 17, 25, 26
_LINK_MAC, _LINK_NAME, _LINK_INFO, _LINK_NAMESPACE, _LINK_TX_QUEUES, _LINK_RX_QUEUES = 1, 3, 18, 28, 31, 32
_INFO_KIND, _INFO_DATA, _VETH_PEER = 1, 2, 1
_ADDRESS_PEER, _ADDRESS_LOCAL = 1, 2
_ROUTE_DESTINATION, _ROUTE_LINK, _ROUTE_GATEWAY = 1, 4, 5
_NEIGHBOUR_ADDRESS, _NEIGHBOUR_MAC = 1, 2
_UP, _PERMANENT, _ON_LINK = 1, 0x80, 4
_MAIN_TABLE, _STATIC, _UNICAST, _SCOPE_UNIVERSE, _SCOPE_LINK = 254, 4, 1, 0, 253
_BLACKHOLE = 6
# The family, the prefix, the table, who made it, the scope, the type and the flags.
_ROUTE = struct.Struct("=BBxx4BI")


class Routing(Netlink):
    def __init__(self) -> None:
        super().__init__(socket.NETLINK_ROUTE)

    def add_veth(self, name: str, mac: str, peer_name: str, peer_mac: str, peer_namespace: int) -> None:
        """`peer_namespace` is a descriptor."""
        peer = _veth_end(peer_name, peer_mac) + _number(_LINK_NAMESPACE, peer_namespace)
        info = attribute(_INFO_KIND, b"veth") + attribute(_INFO_DATA, attribute(_VETH_PEER, peer))
        self.ask(_NEW_LINK, CREATE | EXCLUSIVE, _veth_end(name, mac) + attribute(_LINK_INFO, info))

    def bring_up(self, link: int, mac: str = "") -> None:
        self.ask(_NEW_LINK, 0, _link(link, _UP) + (_mac(_LINK_MAC, mac) if mac else b""))

    def set_address(self, link: int, address: IPv4Address, prefix: int = 32) -> None:
        fields = struct.pack("=BBxxI", socket.AF_INET, prefix, link)
        ends = attribute(_ADDRESS_LOCAL, address.packed) + attribute(_ADDRESS_PEER, address.packed)
        self.ask(_NEW_ADDRESS, CREATE | REPLACE, fields + ends)

    def pin_neighbour(self, link: int, address: IPv4Address, mac: str) -> None:
        """Learnt entries of all namespaces count against one limit, 1,024 by default. These do not."""
        fields = struct.pack("=B3xiHxx", socket.AF_INET, link, _PERMANENT)
        entry = attribute(_NEIGHBOUR_ADDRESS, address.packed) + _mac(_NEIGHBOUR_MAC, mac)
        self.ask(_NEW_NEIGHBOUR, CREATE | REPLACE, fields + entry)

    def add_route_to(self, link: int, address: IPv4Address) -> None:
        """Raises FileExistsError if the address has a route already."""
        self._add_route(link, 32, _SCOPE_LINK, 0, attribute(_ROUTE_DESTINATION, address.packed))

    def add_default_route(self, link: int, gateway: IPv4Address) -> None:
        self._add_route(link, 0, _SCOPE_UNIVERSE, _ON_LINK, attribute(_ROUTE_GATEWAY, gateway.packed))

    def _add_route(self, link: int, prefix: int, scope: int, flags: int, way: bytes) -> None:
        self.ask(
            _NEW_ROUTE, CREATE | EXCLUSIVE, _route(prefix, scope, flags) + way + _number(_ROUTE_LINK, link)
        )

    def prefer_route(self, link: int, destination: IPv4Network, gateway: IPv4Address) -> None:
        """Put a route before any other to its destination. That one serves again once this link has gone."""
        way = attribute(_ROUTE_DESTINATION, destination.network_address.packed)
        way += attribute(_ROUTE_GATEWAY, gateway.packed) + _number(_ROUTE_LINK, link)
        with suppress(FileExistsError):
            self.ask(_NEW_ROUTE, CREATE, _route(destination.prefixlen, flags=_ON_LINK) + way)

    def discard_by_default(self) -> None:
        """Drop in silence what has no other route."""
        self.ask(_NEW_ROUTE, CREATE | EXCLUSIVE, _route(0, kind=_BLACKHOLE))

    def addresses_behind(self, gateway: IPv4Address) -> list[IPv4Address]:
        routes = (dict(attributes(body[_ROUTE.size :])) for body in self.dump(_GET_ROUTE, _route(0)))
        return [
            IPv4Address(one[_ROUTE_DESTINATION])
            for one in routes
            if one.get(_ROUTE_GATEWAY) == gateway.packed
        ]

    def remove_route_to(self, address: IPv4Address) -> None:
        self.ask(_DELETE_ROUTE, 0, _route(32) + attribute(_ROUTE_DESTINATION, address.packed))

    def remove_link(self, link: int) -> None:
        self.ask(_DELETE_LINK, 0, _link(link, 0))


def _route(prefix: int, scope: int = _SCOPE_UNIVERSE, flags: int = 0, kind: int = _UNICAST) -> bytes:
    return _ROUTE.pack(socket.AF_INET, prefix, _MAIN_TABLE, _STATIC, scope, kind, flags)


def _number(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("=I", value))


def _mac(kind: int, text: str) -> bytes:
    return attribute(kind, bytes.fromhex(text.replace(":", "")))


def _link(index: int, flags: int) -> bytes:
    return struct.pack("=4xiII", index, flags, flags)


def _veth_end(name: str, mac: str) -> bytes:
    # It would get queues for each of the host's cores, and use one.
    queues = _number(_LINK_TX_QUEUES, 1) + _number(_LINK_RX_QUEUES, 1)
    return _link(0, 0) + attribute(_LINK_NAME, name.encode() + b"\0") + _mac(_LINK_MAC, mac) + queues
