"""A node's footprint in the host's own namespace: its table, IP forwarding, and other firewalls.

Every method blocks, and runs in a worker thread.
"""

import hashlib
import json
import logging
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from pyroute2 import IPRoute

from aenv_cli.errors import AenvError, Conflict
from aenv_cli.runtime.network import kernel, rulesets
from aenv_cli.runtime.network.addresses import NAME_PREFIX
from aenv_cli.runtime.network.policy import Policy
from aenv_cli.runtime.network.rulesets import FORWARDING_TABLE
from aenv_cli.runtime.network.slot import netlink

log = logging.getLogger(__name__)

_MAIN_TABLE = 254


class Host:
    def __init__(self, folder: Path, policy: Policy) -> None:
        # Names the node's table and starts its links' names, so a restarted node knows its leftovers.
        self.name = NAME_PREFIX + hashlib.sha256(bytes(folder)).hexdigest()[:7]
        self.policy = policy
        self.opened_names: dict[str, tuple[IPv4Address, ...]] = {}
        self._applied = ""

    def own_links(self) -> dict[str, IPv4Address | None]:
        """Return this node's links, each with the address of the slot behind it."""
        links: dict[str, IPv4Address | None] = {name: None for _, name in socket.if_nameindex()}
        links |= {link: network.network_address for network, link, _ in _routes()}
        return {name: address for name, address in links.items() if name.startswith(self.name)}

    def check_subnet(self) -> None:
        subnet = self.policy.subnet
        for network, link, direct in _routes():
            clashes = network.subnet_of(subnet) or (
                direct and network.overlaps(subnet) and network.prefixlen > 8
            )
            if clashes and not link.startswith(NAME_PREFIX):
                raise Conflict(
                    f"cannot use {subnet} for sandboxes: this host already routes {network} on {link}",
                    hint="set another subnet in config.toml",
                )

    def look_up_names(self) -> None:
        """Follow the operator's names. One that does not resolve keeps the addresses that it had."""
        for name in {name for name, _ in self.policy.names}:
            try:
                found = {IPv4Address(item[4][0]) for item in socket.getaddrinfo(name, None, socket.AF_INET)}
            except OSError as error:
                if name not in self.opened_names:
                    log.warning("cannot open %s to guests until it resolves: %s", name, error)
                    self.opened_names[name] = ()
            else:
                self.opened_names[name] = tuple(sorted(item for item in found if not item.is_loopback))

    def install(self) -> None:
        """Put in place whatever is missing. Reloading the host's firewall removes it, so this recurs."""
        tables = _tables()
        named = {(item, port) for name, port in self.policy.names for item in self.opened_names.get(name, ())}
        script = rulesets.host_table(self.name, self.policy, self.policy.endpoints | named)
        if script != self._applied or self.name not in tables:
            kernel.apply_rules(script)
            self._applied = script
        _borrow_forwarding(tables)
        self._pass_iptables(wanted=True)

    def remove(self) -> None:
        if not kernel.find_tool("nft"):
            return
        tables = _tables()
        if self.name in tables or self._applied:
            self._pass_iptables(wanted=False)
            kernel.apply_rules(rulesets.drop_table("inet", self.name))
            self._applied = ""
            if tables - {self.name} == {FORWARDING_TABLE}:
                _return_forwarding()

    def _pass_iptables(self, *, wanted: bool) -> None:
        """Get past the DROP policy of Docker or ufw, which an accept in another table cannot override.

        Our rules go last, so those of the administrator still hold.
        """
        if not kernel.find_tool("iptables"):
            return
        for chain, directions in (("FORWARD", ("-i", "-o")), ("INPUT", ("-i",))):
            try:
                present = kernel.run_tool("iptables", "-w", "-S", chain).splitlines()
            except AenvError as error:  # The table is not one that iptables made, or can read.
                log.debug("%s", error)
                continue
            needed = wanted and f"-P {chain} DROP" in present
            for direction in directions:
                rule = (chain, direction, f"{self.name}+", "-j", "ACCEPT")
                if needed != (" ".join(("-A", *rule)) in present):
                    kernel.run_tool("iptables", "-w", "-A" if needed else "-D", *rule)


def _routes() -> list[tuple[IPv4Network, str, bool]]:
    """Return the main table's routes but the default: the range, its link, and whether it is on-link."""
    with netlink(IPRoute) as routing:
        routes = list(routing.get_routes(family=socket.AF_INET, table=_MAIN_TABLE))
    names = dict(socket.if_nameindex())
    return [
        (IPv4Network((route.get("dst"), route["dst_len"])), names[route.get("oif")], not route.get("gateway"))
        for route in routes
        if route["dst_len"] and route.get("oif") in names
    ]


def _tables() -> set[str]:
    listed = json.loads(kernel.run_tool("nft", "-j", "list", "tables", "inet"))["nftables"]
    names = (item["table"]["name"] for item in listed if "table" in item)
    return {name for name in names if name.startswith(NAME_PREFIX)}


def _forwarding(link: str) -> Path:
    return kernel.sysctl(f"ipv4/conf/{link}/forwarding")


def _forwards(link: str) -> bool:
    with suppress(FileNotFoundError):  # The link has just gone, or has no IPv4.
        return _forwarding(link).read_text().strip() != "0"
    return True


def _borrow_forwarding(tables: set[str]) -> None:
    """Let replies reach guests without making a router of a host that was none.

    `ip_forward` stays as it is: forwarding goes on link by link, behind a rule that limits it to guests.
    """
    if _forwards("all"):
        if FORWARDING_TABLE in tables:
            kernel.apply_rules(rulesets.drop_table("inet", FORWARDING_TABLE))
        return
    links = {index: name for index, name in socket.if_nameindex() if not name.startswith(NAME_PREFIX)}
    if FORWARDING_TABLE in tables:
        links = {index: name for index, name in links.items() if not _forwards(name)}
    if links:
        kernel.apply_rules(rulesets.forwarding_table(links))
    for name in links.values():
        with suppress(FileNotFoundError):
            _forwarding(name).write_text("1")


def _return_forwarding() -> None:
    if not _forwards("all"):
        listed = json.loads(kernel.run_tool("nft", "-j", "list", "set", "inet", FORWARDING_TABLE, "borrowed"))
        for link in (link for item in listed["nftables"] for link in item.get("set", {}).get("elem", ())):
            with suppress(FileNotFoundError):
                _forwarding(str(link)).write_text("0")
    kernel.apply_rules(rulesets.drop_table("inet", FORWARDING_TABLE))
