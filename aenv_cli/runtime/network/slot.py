"""A slot: one network namespace with a TAP device and, if it is connected, a link to the host.

Every method blocks, and runs in a worker thread.
"""

import errno
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute, NetlinkError, NFCTSocket
from pyroute2.netlink.nfnetlink.nfctsocket import NFCTAttrTuple

from aenv_cli.errors import Busy
from aenv_cli.runtime.network import kernel, rulesets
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
from aenv_cli.runtime.network.policy import Policy

_HOST_MAC = "02:ae:00:00:00:01"
_UPLINK_MAC = "02:ae:00:00:00:02"
_NUD_PERMANENT = 0x80
_SCOPE_LINK = 253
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
        self.dns_sockets: tuple[socket.socket, socket.socket] | None = None

    def create(self) -> None:
        kernel.create_namespace(self.namespace)
        with kernel.inside(self.namespace):
            kernel.disable_ipv6("default")
            kernel.create_tap(TAP_NAME)

    def connect(self, policy: Policy, candidates: Iterable[IPv4Address], sets: str = "") -> None:
        """Link the namespace to the host under the first free address. The firewall comes first."""
        self.load_firewall(policy, sets)
        with netlink(IPRoute) as host, open(self.namespace, "rb") as namespace:
            peer = {"ifname": UPLINK_NAME, "address": _UPLINK_MAC, "net_ns_fd": namespace.fileno()}
            host.link("add", ifname=self.link_name, kind="veth", address=_HOST_MAC, peer=peer)
            index = socket.if_nametoindex(self.link_name)
            kernel.disable_ipv6(self.link_name)
            kernel.sysctl(f"ipv4/conf/{self.link_name}/forwarding").write_text("1")
            _bring_up(host, index, policy.host_address)
            self.address = _claim_address(host, index, candidates, policy)
            _pin_neighbour(host, index, self.address, _UPLINK_MAC)
        self.route_host_ports(policy)
        with kernel.inside(self.namespace), netlink(IPRoute) as inner:
            uplink, tap = socket.if_nametoindex(UPLINK_NAME), socket.if_nametoindex(TAP_NAME)
            _bring_up(inner, uplink, self.address)
            _pin_neighbour(inner, uplink, policy.host_address, _HOST_MAC)
            inner.route(
                "add", dst="0.0.0.0/0", gateway=str(policy.host_address), oif=uplink, flags=["onlink"]
            )
            inner.link("set", index=tap, address=GATEWAY_MAC, state="up")
            for address in (GATEWAY, NAMESERVER):
                inner.addr("replace", index=tap, address=address, prefixlen=GUEST_PREFIX)
            _pin_neighbour(inner, tap, IPv4Address(GUEST_ADDRESS), GUEST_MAC)

    def leads_to(self, host_address: IPv4Address) -> bool:
        """Whether `connect` once ran to its end, toward this address of the host."""
        with kernel.inside(self.namespace), netlink(IPRoute) as inner:
            neighbours = {entry.get("dst") for entry in inner.get_neighbours()}
        return self.address is not None and {str(host_address), GUEST_ADDRESS} <= neighbours

    def load_firewall(self, policy: Policy, sets: str) -> None:
        self.has_rules = bool(sets)
        with kernel.inside(self.namespace):
            kernel.apply_rules(rulesets.slot_tables(policy) + sets)
            for name, value in _SETTINGS.items():
                kernel.sysctl(name).write_text(value)

    def route_host_ports(self, policy: Policy) -> None:
        """Let the host's DNAT to loopback work on this link, only while some port needs it."""
        kernel.sysctl(f"ipv4/conf/{self.link_name}/route_localnet").write_text(
            str(int(bool(policy.host_ports)))
        )

    def bind_dns(self) -> None:
        with kernel.inside(self.namespace), ExitStack() as stack:
            udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            udp.bind((NAMESERVER, 53))
            tcp = stack.enter_context(socket.create_server((NAMESERVER, 53)))
            udp.setblocking(False)
            tcp.setblocking(False)
            stack.pop_all()
        self.dns_sockets = udp, tcp

    def change_sets(self, script: str) -> None:
        self.has_rules = True
        with kernel.inside(self.namespace):
            kernel.apply_rules(script)

    def reset(self, default_sets: str) -> None:
        """Forget the last guest. Fails with EBUSY while its VMM still holds the TAP device."""
        with kernel.inside(self.namespace):
            os.close(kernel.open_tap(TAP_NAME))
            kernel.sysctl("ipv4/route/flush").write_text("1")
        if self.address is None:
            return
        self.close_dns()
        if self.has_rules:
            self.change_sets(default_sets)
            self.has_rules = False
        self._forget_flows()
        self.bind_dns()

    def disconnect(self) -> None:
        self.close_dns()
        delete_links([self.link_name])
        if self.address is not None:
            _forget_host_flows(self.address)
        self.address = None

    def close_dns(self) -> None:
        for listener in self.dns_sockets or ():
            listener.close()
        self.dns_sockets = None

    def _forget_flows(self) -> None:
        with kernel.inside(self.namespace):
            # Each flush walks a table that all namespaces share, and many guests never send a packet.
            if int(kernel.sysctl("netfilter/nf_conntrack_count").read_text()) == 0:
                return
            with netlink(NFCTSocket) as conntrack:
                conntrack.flush()
        if self.address is not None:
            _forget_host_flows(self.address)


def destroy(slots: Iterable[Slot]) -> None:
    slots = list(slots)
    # With the namespaces gone first, the kernel removes their links in one batch.
    for slot in slots:
        slot.close_dns()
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


def _bring_up(routing: IPRoute, index: int, address: IPv4Address) -> None:
    routing.addr("add", index=index, address=str(address), prefixlen=32)
    routing.link("set", index=index, state="up")


def _pin_neighbour(routing: IPRoute, index: int, address: IPv4Address, mac: str) -> None:
    # Learnt entries of all namespaces count against one limit, 1,024 by default. Permanent ones do not.
    routing.neigh("replace", ifindex=index, dst=str(address), lladdr=mac, state=_NUD_PERMANENT)


def _claim_address(
    host: IPRoute, index: int, candidates: Iterable[IPv4Address], policy: Policy
) -> IPv4Address:
    # The kernel refuses a second route to an address, which settles the race between nodes.
    for address in candidates:
        with _tolerating(errno.EEXIST):
            host.route("add", dst=f"{address}/32", oif=index, scope=_SCOPE_LINK)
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
