"""What a guest reaches, shown with real packets to hosts of the test's own."""

import socket

import pytest

from aenv_cli.runtime.network import GATEWAY, HOST_NAME, NAMESERVER, EgressRules, kernel, pool, rulesets
from aenv_cli.runtime.network.addresses import NAMESERVER_MAC
from tests.network.harness import (
    ALL,
    CGNAT,
    HOST,
    OTHER,
    PRIVATE,
    PRIVATE_TOO,
    SUBNET,
    WEB,
    eventually,
    in_slot,
    only,
    slot_address,
    talk,
)
from tests.support.netns import needs_namespaces

pytestmark = needs_namespaces

HOST_END = "10.212.0.1"


def test_by_default_only_public_addresses_are_reached(world, host, node):
    world.serve_name(host, 80, "host")
    guest = node.guest()
    with guest.connect(WEB) as connection:
        assert talk(connection) == ["web", HOST]
    closed = (PRIVATE, PRIVATE_TOO, CGNAT, HOST, HOST_END, GATEWAY, NAMESERVER)
    assert [guest.fetch(address) for address in closed] == [None] * len(closed)


def test_both_tables_close_link_local_and_loopback(host, node):
    guest = node.guest()
    for ruleset in (in_slot(guest.link, "nft", "list", "ruleset"), host.run("nft", "list", "ruleset").stdout):
        closed = ruleset.partition("set closed")[2].partition("}")[0]
        assert all(item in closed for item in ("169.254.0.0/16", "127.0.0.0/8", "168.63.129.16"))
        assert "ip daddr @closed goto refuse" in ruleset


def test_nothing_reaches_a_sandbox_even_when_its_range_is_open(world, host, start_node):
    node = start_node(open_to_guests=["10.0.0.0/8"])
    first, second = node.guest("a", only(SUBNET)), node.guest("b")
    world.serve_name(second.namespace, 80, "sibling")
    assert first.fetch(slot_address(second.link)) is None
    with host.socket() as connection, pytest.raises(ConnectionRefusedError):
        connection.connect((slot_address(second.link), 80))


def test_a_foreign_source_address_does_not_get_out(world, node):
    guest = node.guest()
    guest.namespace.ip("address add 10.0.2.77/24 dev eth0")
    with world.hosts["web"].socket(socket.SOCK_DGRAM) as server:
        server.bind((WEB, 7))
        guest.send_datagram(b"foreign", (WEB, 7), source="10.0.2.77")
        guest.send_datagram(b"own", (WEB, 7))
        assert server.recv(100) == b"own"


def test_no_link_has_ipv6(host, node):
    guest = node.guest()
    assert in_slot(guest.link, "ip", "-6", "address") == ""
    assert host.run("ip", "-6", "address", "show", guest.link.namespace.name).stdout == ""


def test_the_vmm_has_no_network_of_its_own(node):
    with kernel.inside(node.attach("a").namespace):
        udp = socket.socket(type=socket.SOCK_DGRAM)
    with udp, pytest.raises(PermissionError):
        udp.sendto(b"x", (WEB, 7))


def test_rules_by_address(node):
    guest = node.guest("a", EgressRules.parse(internet=False))
    assert (guest.fetch(WEB), guest.fetch(OTHER)) == (None, None)
    for allow, deny, expected in [
        ([WEB], [ALL], ("web", None)),
        ([], [WEB], (None, "other")),
        (["203.0.113.16/28", OTHER], ["203.0.113.0/24", WEB, "::/0"], (None, "other")),
        ([ALL, PRIVATE], [ALL], ("web", "other")),
        ([], [ALL], (None, None)),
        ([], [], ("web", "other")),
    ]:
        node.update("a", EgressRules.parse(allow, deny))
        assert (guest.fetch(WEB), guest.fetch(OTHER), guest.fetch(PRIVATE)) == (*expected, None), (
            allow,
            deny,
        )


def test_an_update_cuts_only_the_flows_that_it_denies(node):
    guest = node.guest()
    with guest.connect(WEB) as kept, guest.connect(OTHER) as cut:
        assert talk(cut)[0] == "other"
        node.update("a", only(WEB))
        assert talk(kept)[0] == "web"
        with pytest.raises(ConnectionResetError):
            talk(cut)


def test_an_update_also_stops_what_a_denied_peer_sends(world, node):
    guest = node.guest()
    with (
        guest.namespace.socket(socket.SOCK_DGRAM) as udp,
        world.hosts["other"].socket(socket.SOCK_DGRAM) as peer,
    ):
        peer.bind((OTHER, 7))
        udp.sendto(b"hello", (OTHER, 7))
        mapped = peer.recvfrom(100)[1]
        node.update("a", only(WEB))
        peer.connect(mapped)
        peer.send(b"denied")
        with pytest.raises(OSError, match="No route to host"):
            peer.recv(100)
        node.update("a", EgressRules())
        peer.send(b"allowed")
        assert udp.recv(100) == b"allowed"


def test_the_operator_opens_ranges_and_single_ports(start_node):
    node = start_node(open_to_guests=["172.20.0.0/24", f"{PRIVATE}:81"])
    guest = node.guest()
    reached = [
        guest.fetch(*target) for target in ((PRIVATE_TOO, 80), (PRIVATE, 81), (PRIVATE, 80), (CGNAT, 81))
    ]
    assert reached == ["private", "private", None, None]
    node.update("a", only(PRIVATE))
    assert (guest.fetch(PRIVATE, 81), guest.fetch(PRIVATE_TOO)) == ("private", None)


def test_the_operator_opens_a_loopback_service_of_the_host(world, host, start_node):
    world.serve_name(host, 8000, "model", address="127.0.0.1")
    world.serve_name(host, 8001, "secret")
    world.serve_name(host, 8002, "listed")
    node = start_node(open_to_guests=["host:8000", f"{HOST}:8002", "198.51.100.0/24"])
    guest = node.guest()
    assert guest.resolve(HOST_NAME) == [GATEWAY]
    assert (guest.fetch(GATEWAY, 8000), guest.fetch(HOST, 8002)) == ("model", "listed")
    assert [guest.fetch(*target) for target in ((GATEWAY, 8001), (HOST, 8001), (HOST_END, 8000))] == [
        None
    ] * 3
    node.update("a", only())
    assert guest.fetch(GATEWAY, 8000) is None
    node.update("a", only(HOST_NAME))
    assert guest.fetch(GATEWAY, 8000) == "model"


def test_an_opened_name_is_followed_when_it_moves(monkeypatch, start_node):
    current = [PRIVATE]
    monkeypatch.setattr(pool, "UPKEEP_SECONDS", 0.2)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (current[0], 0))])
    guest = start_node(open_to_guests=["Model.Corp:81"]).guest()
    assert guest.resolve("model.corp") == [PRIVATE]
    assert (guest.fetch(PRIVATE, 81), guest.fetch(PRIVATE, 80), guest.fetch(CGNAT, 81)) == (
        "private",
        None,
        None,
    )
    current[0] = CGNAT
    eventually(lambda: guest.fetch(CGNAT, 81))
    assert (guest.resolve("model.corp"), guest.fetch(PRIVATE, 81)) == ([CGNAT], None)


def test_a_port_that_the_host_publishes_by_dnat_stays_closed(host, node):
    chain = (
        f"chain published {{ type nat hook prerouting priority dstnat; tcp dport 8080 dnat to {WEB}:80; }}"
    )
    host.run("nft", "-f", "-", input=f"table ip containers {{\n{chain}\n}}\n")
    guest = node.guest()
    assert (guest.fetch(HOST, 8080), guest.fetch(OTHER, 8080)) == (None, "web")


def test_the_name_server_also_answers_at_the_mac_of_user_mode(node):
    guest = node.guest()
    guest.namespace.ip(f"neighbour replace {NAMESERVER} lladdr {NAMESERVER_MAC} dev eth0")
    assert guest.resolve("web.test") == [WEB]


def test_a_guest_at_its_connection_limit_leaves_its_neighbour_alone(start_node, monkeypatch):
    monkeypatch.setattr(rulesets, "MAX_CONNECTIONS", 2)
    node = start_node()
    greedy, neighbour = node.guest("a"), node.guest("b")
    with greedy.connect(WEB) as first, greedy.connect(WEB) as second:
        assert (talk(first)[0], talk(second)[0]) == ("web", "web")
        assert (greedy.fetch(WEB), neighbour.fetch(WEB)) == (None, "web")
