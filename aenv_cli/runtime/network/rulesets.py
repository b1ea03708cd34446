"""The nftables scripts. Only parsed addresses, numbers and names of our own making go into them."""

from collections.abc import Collection, Iterable, Iterator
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
from aenv_cli.runtime.network.flows import LOG_GROUP
from aenv_cli.runtime.network.policy import Policy
from aenv_cli.runtime.network.rules import WEB_PORTS, EgressRules

MAX_CONNECTIONS = 16384
DNS_PACKETS_PER_SECOND = 100
DNS_PACKET_BURST = 1000
FORWARDING_TABLE = f"{NAME_PREFIX}_forwarding"
PROXY_PORT = 15001
# Inside a slot it is on the guest's packets that belong to the proxy, and on the proxy's own.
PROXY_MARK = 1

_PORTED = "meta l4proto { tcp, udp }"
# A refusal fails at once, where a dropped packet would cost the guest minutes of retries.
_REJECT = """meta l4proto tcp reject with tcp reset
        reject with icmpx type admin-prohibited"""
_TO_PROXY = f"meta mark set {PROXY_MARK} accept"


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
    chain refuse {{
        iifname "{TAP_NAME}" ct state new log prefix "refused" group {LOG_GROUP}
        {_REJECT}
    }}
    chain arrive {{
        type filter hook prerouting priority raw;
        meta nfproto != ipv4 drop
        # A private network's connections outlive their slots. Its router checks their sources.
        iifname "{PEER_PREFIX}*" notrack accept
        iifname "{TAP_NAME}" ip saddr != {GUEST_ADDRESS} fib daddr oifname "{PEER_PREFIX}*" notrack accept
        iifname "{TAP_NAME}" ip saddr != {GUEST_ADDRESS} drop
    }}
    # `slot_sets` fills it for a sandbox that uses the proxy.
    chain choose {{
        type filter hook prerouting priority mangle;
    }}
    # What the node closes, and what stays inside the node, is left to the chains below.
    chain divert {{
        ip daddr {GATEWAY} tcp dport @host_ports {_TO_PROXY}
        fib daddr oifname != "{UPLINK_NAME}" accept
        ip daddr {policy.subnet} accept
        ip daddr != @closed {_TO_PROXY}
        ip daddr @open_ranges {_TO_PROXY}
        tcp dport @named_ports {_TO_PROXY}
        ip daddr . tcp dport @endpoints {_TO_PROXY}
    }}
    chain to_host {{
        type nat hook prerouting priority dstnat;
        meta mark {PROXY_MARK} meta l4proto tcp dnat ip to {GATEWAY}:{PROXY_PORT}
        iifname "{TAP_NAME}" ip daddr {GATEWAY} {_PORTED} th dport @host_ports \
            dnat ip to {policy.host_address}
    }}
    chain input {{
        type filter hook input priority filter; policy drop;
        iifname != "{TAP_NAME}" ct state established,related accept
        iifname != "{TAP_NAME}" goto refuse
        meta mark {PROXY_MARK} tcp dport {PROXY_PORT} ct status dnat accept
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
        meta mark {PROXY_MARK} goto from_proxy
    }}
    chain from_proxy {{
        oifname != "{UPLINK_NAME}" goto refuse
        ip daddr {policy.host_address} tcp dport @host_ports accept
        jump node_policy
        accept
    }}
    # Every packet is judged, in both directions, so a change of the sets also cuts established flows.
    chain forward {{
        type filter hook forward priority filter; policy drop;
        ct state untracked goto private
        ct state invalid goto refuse
        # This is QUIC, or a connection that is older than the rule which hands it to the proxy.
        meta mark {PROXY_MARK} goto refuse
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
        iifname "{TAP_NAME}" log prefix "allowed" group {LOG_GROUP}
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
    sets = (f"flush set inet sandbox {name}\n" + _additions(name, items) for name, items in contents.items())
    choices = (f'add rule inet sandbox choose iifname "{TAP_NAME}" {rule}\n' for rule in _choices(rules))
    return "".join([*sets, "flush chain inet sandbox choose\n", *choices])


def _choices(rules: EgressRules) -> Iterator[str]:
    """Yield the rules that pick the proxy's traffic. QUIC is picked to be refused, and clients fall back."""
    tcp, quic = "meta l4proto tcp", "udp dport 443"
    if rules.proxy:
        for kind in (tcp, quic) if rules.proxy.domains else (tcp,):
            yield f"{kind} ip daddr @allowed goto divert"
            yield f"{kind} ip daddr != @denied goto divert"
    if rules.allows_domains:
        yield "ip daddr @allowed accept"
        if not rules.proxy:  # A connection from before the rule goes on, if its address stays open.
            yield f"{tcp} ct state established ct status & dnat == 0 accept"
        for kind in (tcp, quic):
            yield f"{kind} ip daddr @learnt goto divert"
        if rules.name_servers is not None:
            yield f"tcp dport {_listed(WEB_PORTS)} goto divert"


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
    chain refuse {{
        {_REJECT}
    }}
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
