"""The nftables scripts. Only parsed addresses, numbers and names of our own making go into them."""

from collections.abc import Collection, Iterable
from ipaddress import IPv4Address, IPv4Network

from aenv_cli.runtime.network.addresses import (
    CLOSED_RANGES,
    GATEWAY,
    GUEST_ADDRESS,
    NAME_PREFIX,
    NAMESERVER,
    NAMESERVER_MAC,
    PEER_PREFIX,
    TAP_NAME,
    UPLINK_NAME,
)
from aenv_cli.runtime.network.policy import Policy
from aenv_cli.runtime.network.rules import EgressRules

MAX_CONNECTIONS = 16384
DNS_PACKETS_PER_SECOND = 100
DNS_PACKET_BURST = 1000
FORWARDING_TABLE = f"{NAME_PREFIX}_forwarding"

_PORTED = "meta l4proto { tcp, udp }"
# A refusal fails at once, where a dropped packet would cost the guest minutes of retries.
_REFUSE = """chain refuse {
        meta l4proto tcp reject with tcp reset
        reject with icmpx type admin-prohibited
    }"""


def slot_tables(policy: Policy) -> str:
    """The firewall inside a sandbox's namespace. Its sets start empty, which is the default rules."""
    named_ports = {port for _, port in policy.names}
    return f"""
{drop_table("inet", "sandbox")}
table inet sandbox {{
    set allowed {{ type ipv4_addr; flags interval; }}
    set denied {{ type ipv4_addr; flags interval; }}
    set learnt {{ type ipv4_addr; }}
    {_set("closed", "ipv4_addr; flags interval", CLOSED_RANGES)}
    {_set("open_ranges", "ipv4_addr; flags interval", policy.ranges)}
    {_set("named_ports", "inet_service", named_ports)}
    {_endpoint_set(policy.endpoints)}
    {_set("host_ports", "inet_service", policy.host_ports)}
    {_REFUSE}
    chain arrive {{
        type filter hook prerouting priority raw;
        meta nfproto != ipv4 drop
        # A private network's connections outlive their slots. Its router checks their sources.
        iifname "{PEER_PREFIX}*" notrack accept
        iifname "{TAP_NAME}" ip saddr != {GUEST_ADDRESS} fib daddr oifname "{PEER_PREFIX}*" notrack accept
        iifname "{TAP_NAME}" ip saddr != {GUEST_ADDRESS} drop
    }}
    chain to_host {{
        type nat hook prerouting priority dstnat;
        iifname "{TAP_NAME}" ip daddr {GATEWAY} {_PORTED} th dport @host_ports \
            dnat ip to {policy.host_address}
    }}
    chain input {{
        type filter hook input priority filter; policy drop;
        iifname != "{TAP_NAME}" goto refuse
        ip daddr {{ {GATEWAY}, {NAMESERVER} }} icmp type echo-request accept
        ip daddr {NAMESERVER} {_PORTED} th dport 53 goto dns
        goto refuse
    }}
    chain dns {{
        limit rate {DNS_PACKETS_PER_SECOND}/second burst {DNS_PACKET_BURST} packets accept
    }}
    # The VMM lives in this namespace, and gets no network of its own.
    chain output {{
        type filter hook output priority filter; policy drop;
        oifname "{TAP_NAME}" accept
        ct state related accept
        tcp flags rst accept
    }}
    # Every packet is judged, in both directions, so a change of the sets also cuts established flows.
    chain forward {{
        type filter hook forward priority filter; policy drop;
        ct state untracked goto private
        ct state invalid goto refuse
        iifname "{UPLINK_NAME}" ct direction original drop
        iifname "{TAP_NAME}" jump node_policy
        ct state new ct count over {MAX_CONNECTIONS} goto refuse
        ct original ip daddr @allowed accept
        ct original ip daddr @learnt accept
        ct original ip daddr @denied goto refuse
        accept
    }}
    chain private {{
        iifname "{TAP_NAME}" oifname "{PEER_PREFIX}*" accept
        iifname "{PEER_PREFIX}*" oifname "{TAP_NAME}" accept
        drop
    }}
    # The host's table decides exactly. This one keeps private ranges closed if that is ever flushed.
    chain node_policy {{
        ct status dnat return
        ip daddr {policy.subnet} goto refuse
        ip daddr @open_ranges return
        {_PORTED} th dport @named_ports return
        {_PORTED} ip daddr . th dport @endpoints return
        ip daddr @closed goto refuse
    }}
    # Random ports keep clones, whose sockets are alike, from meeting in one flow of the host.
    chain leave {{
        type nat hook postrouting priority srcnat;
        oifname "{UPLINK_NAME}" masquerade fully-random
    }}
}}
{drop_table("netdev", "sandbox")}
# A guest that last ran on the user-mode network remembers a MAC of its own for the name server.
table netdev sandbox {{
    chain arrive {{
        type filter hook ingress device "{TAP_NAME}" priority filter;
        ether daddr {NAMESERVER_MAC} meta pkttype set host
    }}
}}
"""


def slot_sets(rules: EgressRules, learnt: Collection[IPv4Address]) -> str:
    contents: dict[str, Collection[IPv4Address | IPv4Network]]
    contents = {"allowed": rules.allowed_ranges, "denied": rules.denied_ranges, "learnt": learnt}
    return "".join(
        f"flush set inet sandbox {name}\n" + _additions(name, items) for name, items in contents.items()
    )


def learnt_additions(addresses: Collection[IPv4Address]) -> str:
    return _additions("learnt", addresses)


def host_table(name: str, policy: Policy, endpoints: Collection[tuple[IPv4Address, int]]) -> str:
    """A node's table on the host. `name` also starts the names of that node's links."""
    to_host = f"ip daddr {policy.host_address} {_PORTED} th dport @host_ports"
    return f"""
{drop_table("inet", name)}
table inet {name} {{
    {_set("closed", "ipv4_addr; flags interval", CLOSED_RANGES)}
    {_set("open_ranges", "ipv4_addr; flags interval", policy.ranges)}
    {_set("host_ports", "inet_service", policy.host_ports)}
    {_endpoint_set(endpoints)}
    {_REFUSE}
    # Before any DNAT, so that a container's published port counts as a service of the host.
    chain arrive {{
        type filter hook prerouting priority mangle;
        iifname "{name}*" goto from_guest
    }}
    chain from_guest {{
        meta nfproto != ipv4 drop
        fib saddr . iif oif missing drop
        ct state invalid drop
        ct state related accept
        ct direction reply accept
        {to_host} accept
        ip daddr {policy.subnet} goto refuse
        {_PORTED} ip daddr . th dport @endpoints accept
        fib daddr type != unicast goto refuse
        ip daddr @open_ranges accept
        ip daddr @closed goto refuse
    }}
    chain to_host {{
        type nat hook prerouting priority dstnat - 1;
        iifname "{name}*" {to_host} dnat ip to 127.0.0.1
    }}
    chain forward {{
        type filter hook forward priority filter;
        iifname "{name}*" tcp flags syn tcp option maxseg size set rt mtu
        oifname "{name}*" ct state != {{ established, related }} drop
    }}
    chain leave {{
        type nat hook postrouting priority srcnat;
        iifname "{name}*" masquerade
    }}
}}
"""


def forwarding_table(link_indexes: Collection[int]) -> str:
    """Keep links that forward only for the guests' sake from routing anything else. Nodes share it."""
    return f"""
table inet {FORWARDING_TABLE} {{
    {_set("borrowed", "iface_index", link_indexes)}
    chain forward {{ type filter hook forward priority filter; }}
}}
flush chain inet {FORWARDING_TABLE} forward
add rule inet {FORWARDING_TABLE} forward meta nfproto ipv4 iif @borrowed oifname != "{NAME_PREFIX}*" drop
"""


def drop_table(family: str, name: str) -> str:
    # Adding it first makes the deletion succeed where there was none.
    return f"add table {family} {name}\ndelete table {family} {name}\n"


def _listed(items: Iterable[object]) -> str:
    return "{ " + ", ".join(map(str, items)) + " }"


def _set(name: str, kind: str, items: Collection[object]) -> str:
    return f"set {name} {{ type {kind}; {f'elements = {_listed(items)};' if items else ''} }}"


def _endpoint_set(endpoints: Iterable[tuple[IPv4Address, int]]) -> str:
    pairs = [f"{address} . {port}" for address, port in sorted(endpoints)]
    return _set("endpoints", "ipv4_addr . inet_service", pairs)


def _additions(name: str, items: Collection[IPv4Address | IPv4Network]) -> str:
    return f"add element inet sandbox {name} {_listed(items)}\n" if items else ""
