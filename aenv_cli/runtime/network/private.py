"""The data path of private networks: each has a router, a namespace that is linked to its members' slots.

Nothing on the way translates addresses or tracks connections, so a connection lives in its two guests alone,
and goes on wherever both are restored. Copies of a network have the same addresses and different routers.
"""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from pathlib import Path
from weakref import WeakValueDictionary

from aenv_cli.runtime.network import kernel
from aenv_cli.runtime.network.addresses import GUEST_ADDRESS, NAME_PREFIX, PEER_PREFIX, TAP_NAME
from aenv_cli.runtime.network.kernel import off_loop
from aenv_cli.runtime.network.routing import Routing

_ROUTER_MAC, _SLOT_MAC = "02:ae:00:00:00:03", "02:ae:00:00:00:04"
# Stands for a link's other end in routes. No packet carries it.
_NEXT_HOP = IPv4Address("169.254.0.1")
_GUEST = IPv4Address(GUEST_ADDRESS)
_LINK_NAME_LIMIT = 15
_ROUTER_SETTINGS = {
    "ipv4/ip_forward": "1",
    "ipv4/conf/all/accept_source_route": "0",
    # A link has a route to one address, so the strict check of the way back drops every forged source.
    # The kernel goes by the higher of a link's own value and that of "all", and 2 is the loose check.
    "ipv4/conf/all/rp_filter": "1",
    "ipv4/conf/default/rp_filter": "1",
}


def _no_names(_name: str) -> Sequence[IPv4Address]:
    return ()


@dataclass(frozen=True)
class Peering:
    """A machine's place in private networks."""

    # Each network's ID, with the guest's address there.
    endpoints: tuple[tuple[str, IPv4Interface], ...] = ()
    # Gives the addresses of the peers that have a name.
    resolve: Callable[[str], Sequence[IPv4Address]] = _no_names

    @property
    def addresses(self) -> tuple[IPv4Interface, ...]:
        return tuple(address for _, address in self.endpoints)


class Routers:
    """The kernel holds their state, so traffic goes on while no node runs. A slot goes by its namespace."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The networks that each slot is linked to, and how many slots each network has.
        self._linked: dict[Path, set[str]] = {}
        self._slots: Counter[str] = Counter()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def recover(self, slots: Iterable[Path]) -> None:
        """Adopt the routers that these slots are linked to, and remove the others."""
        by_name = {slot.name: slot for slot in slots}
        for router in self._folder.glob("*"):
            linked = by_name.keys() & await off_loop(_links_in, router)
            for name in linked:
                self._linked.setdefault(by_name[name], set()).add(router.name)
                self._slots[router.name] += 1
            if not linked:
                await off_loop(kernel.remove_namespace, router)

    async def link(self, slot: Path, peering: Peering) -> None:
        """Leave a slot linked to exactly these networks. The caller makes one change of a slot at a time."""
        wanted = dict(peering.endpoints)
        for network in self._linked.get(slot, set()) - wanted.keys():
            await off_loop(_unlink, slot, network, [address.ip for address in peering.addresses])
            self._linked[slot].remove(network)
            await self._leave(network)
        for network, address in wanted.items():
            async with self._lock(network):
                if not self._slots[network]:
                    await off_loop(_make_router, self._folder / network)
                if network not in self._linked.setdefault(slot, set()):
                    self._linked[slot].add(network)
                    self._slots[network] += 1
            await off_loop(_link, slot, self._folder / network, address)
        if not wanted:
            self._linked.pop(slot, None)

    async def _leave(self, network: str) -> None:
        async with self._lock(network):
            self._slots[network] -= 1
            if not self._slots[network]:
                del self._slots[network]
                await off_loop(kernel.remove_namespace, self._folder / network)

    def _lock(self, network: str) -> asyncio.Lock:
        return self._locks.setdefault(network, asyncio.Lock())


def _peer_link(network: str) -> str:
    return (PEER_PREFIX + network)[:_LINK_NAME_LIMIT]


def _links_in(router: Path) -> list[str]:
    if not kernel.is_namespace(router):
        return []
    with kernel.inside(router):
        return [name for _, name in socket.if_nameindex() if name.startswith(NAME_PREFIX)]


def _make_router(router: Path) -> None:
    router.parent.mkdir(exist_ok=True)
    kernel.remove_namespace(router)  # An earlier try may have failed halfway.
    kernel.create_namespace(router)
    with kernel.inside(router), Routing() as routing:
        kernel.disable_ipv6("default")
        for name, value in _ROUTER_SETTINGS.items():
            kernel.set_sysctl(name, value)
        # The kernel takes no route over a next hop until the namespace has some address.
        routing.bring_up(socket.if_nametoindex("lo"))
        # A member that is paused, or not restored yet, must be silent: an error would end connections to it.
        routing.discard_by_default()


def _link(slot: Path, router: Path, address: IPv4Interface) -> None:
    """It may be repeated, and so completes what a killed node has begun."""
    peer_link = _peer_link(router.name)
    with kernel.inside(router), Routing() as routing, open(slot, "rb", buffering=0) as namespace:
        with suppress(FileExistsError):
            routing.add_veth(slot.name, _ROUTER_MAC, peer_link, _SLOT_MAC, namespace.fileno())
        _route_over(routing, slot.name, _SLOT_MAC, IPv4Network(address.ip))
    with kernel.inside(slot), Routing() as routing:
        _route_over(routing, peer_link, _ROUTER_MAC, address.network)
        routing.prefer_route(socket.if_nametoindex(TAP_NAME), IPv4Network(address.ip), _GUEST)


def _route_over(routing: Routing, name: str, far_mac: str, destination: IPv4Network) -> None:
    link = socket.if_nametoindex(name)
    routing.bring_up(link)
    routing.pin_neighbour(link, _NEXT_HOP, far_mac)
    routing.prefer_route(link, destination, _NEXT_HOP)


def _unlink(slot: Path, network: str, kept: Collection[IPv4Address]) -> None:
    with kernel.inside(slot), Routing() as routing:
        for address in routing.addresses_behind(_GUEST):
            if address not in kept:
                routing.remove_route_to(address)
        for link, name in socket.if_nameindex():
            if name == _peer_link(network):
                routing.remove_link(link)
