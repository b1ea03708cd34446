"""A slot: one network namespace with a TAP device and, if it is connected, a link to the host.

Every method blocks, and runs in a worker thread.
"""

import errno
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute, NetlinkError, NFCTSocket
from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple

from aenv_cli.errors import Busy
from aenv_cli.files import read_small
from aenv_cli.runtime.network import flows, kernel, rulesets
from aenv_cli.runtime.network.addresses import (
    GATEWAY,
    GATEWAY_MAC,
    GUEST_ADDRESS,
    GUEST_MAC,
    GUEST_PREFIX,
    NAMESERVER,
    TAP_NAME,
    UPLINK_NAME,
)
from aenv_cli.runtime.network.firewall import Firewall
from aenv_cli.runtime.network.policy import Policy
from aenv_cli.runtime.network.routing import Routing

_HOST_MAC = "02:ae:00:00:00:01"
_UPLINK_MAC = "02:ae:00:00:00:02"
_SETTINGS = {
    "ipv4/ip_forward": "1",
    "ipv4/conf/all/accept_source_route": "0",
    # A connection from before a snapshot is then invalid and gets a reset, instead of hanging.
    "netfilter/nf_conntrack_tcp_loose": "0",
    # But a late packet of a live connection must not get one.
    "netfilter/nf_conntrack_tcp_be_liberal": "1",
}


class Slot:
    def __init__(self, namespace: Path) -> None:
        self.namespace = namespace
        self.link_name = namespace.name
        self.address: IPv4Address | None = None
        self.has_rules = False
        # Whether another program may have changed the namespace.
        self.is_lent = False
        self.dns_sockets: tuple[socket.socket, socket.socket] | None = None
        self.flow_log: socket.socket | None = None

    def create(self) -> None:
        kernel.create_namespace(self.namespace)
        with kernel.inside(self.namespace):
            kernel.disable_ipv6("default")
            kernel.create_tap(TAP_NAME)

    def connect(self, policy: Policy, candidates: Iterable[IPv4Address]) -> None:
        """Link the namespace, which has its firewall, to the host under the first free address."""
        with Routing() as host, open(self.namespace, "rb", buffering=0) as namespace:
            host.add_veth(self.link_name, _HOST_MAC, UPLINK_NAME, _UPLINK_MAC, namespace.fileno())
            link = socket.if_nametoindex(self.link_name)
            kernel.disable_ipv6(self.link_name)
            kernel.set_sysctl(f"ipv4/conf/{self.link_name}/forwarding", "1")
            host.set_address(link, policy.host_address)
            host.bring_up(link)
            self.address = _claim_address(host, link, candidates, policy)
            host.pin_neighbour(link, self.address, _UPLINK_MAC)
        self.route_host_ports(policy)
        with kernel.inside(self.namespace), Routing() as inner:
            uplink, tap = socket.if_nametoindex(UPLINK_NAME), socket.if_nametoindex(TAP_NAME)
            inner.set_address(uplink, self.address)
            inner.bring_up(uplink)
            inner.pin_neighbour(uplink, policy.host_address, _HOST_MAC)
            inner.add_default_route(uplink, policy.host_address)
            inner.bring_up(tap, GATEWAY_MAC)
            for address in (GATEWAY, NAMESERVER):
                inner.set_address(tap, IPv4Address(address), GUEST_PREFIX)
            inner.pin_neighbour(tap, IPv4Address(GUEST_ADDRESS), GUEST_MAC)

    def leads_to(self, host_address: IPv4Address) -> bool:
        """Whether `connect` once ran to its end, toward this address of the host."""
        with kernel.inside(self.namespace), netlink(IPRoute) as inner:
            neighbours = {entry.get("dst") for entry in inner.get_neighbours()}
        return self.address is not None and {str(host_address), GUEST_ADDRESS} <= neighbours

    def load_firewall(self, firewall: Firewall) -> None:
        with kernel.inside(self.namespace):
            firewall.load()
            _apply_settings()

    def replace_firewall(self, policy: Policy, sets: str) -> None:
        self.has_rules = bool(sets)
        with kernel.inside(self.namespace):
            kernel.apply_rules(rulesets.slot_tables(policy) + sets)
            _apply_settings()

    def route_host_ports(self, policy: Policy) -> None:
        """Let the host's DNAT to loopback work on this link, only while some port needs it."""
        kernel.set_sysctl(f"ipv4/conf/{self.link_name}/route_localnet", "1" if policy.host_ports else "0")

    def bind_sockets(self) -> None:
        with kernel.inside(self.namespace):
            self._bind_sockets()

    def _bind_sockets(self) -> None:
        with ExitStack() as stack:
            udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            udp.bind((NAMESERVER, 53))
            tcp = stack.enter_context(socket.create_server((NAMESERVER, 53)))
            udp.setblocking(False)
            tcp.setblocking(False)
            self.flow_log = flows.open_log()
            stack.pop_all()
        self.dns_sockets = udp, tcp

    def change_sets(self, script: str) -> None:
        self.has_rules = True
        with kernel.inside(self.namespace):
            kernel.apply_rules(script)

    def reset(self, default_sets: str) -> None:
        """Forget the last guest. Fails with EBUSY while its VMM still holds the TAP device."""
        if self.is_lent:
            raise Busy("an extension may have changed it")
        with kernel.inside(self.namespace):
            os.close(kernel.open_tap(TAP_NAME))
            kernel.set_sysctl("ipv4/route/flush", "1")
            if self.address is None:
                return
            self.close_sockets()
            if self.has_rules:
                kernel.apply_rules(default_sets)
                self.has_rules = False
            had_flows = _forget_flows()
            self._bind_sockets()
        if had_flows:
            _forget_host_flows(self.address)

    def disconnect(self) -> None:
        self.close_sockets()
        delete_links([self.link_name])
        if self.address is not None:
            _forget_host_flows(self.address)
        self.address = None

    def close_sockets(self) -> None:
        for listener in self.dns_sockets or ():
            listener.close()
        self.dns_sockets = None
        if self.flow_log:
            self.flow_log.close()
        self.flow_log = None


def _forget_flows() -> bool:
    """Return whether the calling thread's namespace had any."""
    # Each flush walks a table that all namespaces share, and many guests never send a packet.
    if not int(read_small("/proc/sys/net/netfilter/nf_conntrack_count")):
        return False
    with netlink(NFCTSocket) as conntrack:
        conntrack.flush()
    return True


def _apply_settings() -> None:
    for name, value in _SETTINGS.items():
        kernel.set_sysctl(name, value)


def destroy(slots: Iterable[Slot]) -> None:
    slots = list(slots)
    # With the namespaces gone first, the kernel removes their links in one batch.
    for slot in slots:
        slot.close_sockets()
        kernel.remove_namespace(slot.namespace)
    for slot in slots:
        slot.disconnect()


def delete_links(names: Iterable[str]) -> None:
    for name in names:
        try:
            index = socket.if_nametoindex(name)
        except OSError:
            continue
        with netlink(IPRoute) as host, _tolerating(errno.ENODEV):
            host.link("del", index=index)


@contextmanager
def netlink(family: Callable[[], Any]) -> Iterator[Any]:
    """Open a netlink socket in this thread's namespace. Its errors come out as OSError."""
    try:
        with closing(family()) as connection:
            yield connection
    except NetlinkError as error:
        raise OSError(error.code, os.strerror(error.code)) from error


@contextmanager
def _tolerating(code: int) -> Iterator[None]:
    try:
        yield
    except NetlinkError as error:
        if error.code != code:
            raise


def _claim_address(
    host: Routing, link: int, candidates: Iterable[IPv4Address], policy: Policy
) -> IPv4Address:
    # The kernel refuses a second route to an address, which settles the race between nodes.
    for address in candidates:
        with suppress(FileExistsError):
            host.add_route_to(link, address)
            return address
    raise Busy(
        f"cannot connect another sandbox: every address of {policy.subnet} is taken",
        hint="pause or remove sandboxes, or set a larger subnet",
    )


def _forget_host_flows(address: IPv4Address) -> None:
    with netlink(NFCTSocket) as conntrack:
        for flow in list(conntrack.dump(tuple_orig=NFCTAttrTuple(saddr=str(address)))):
            origin = NFCTAttrTuple.from_netlink(socket.AF_INET, flow.get_attr("CTA_TUPLE_ORIG"))
            if origin.saddr == str(address):
                with _tolerating(errno.ENOENT):
                    conntrack.entry("del", tuple_orig=origin)
