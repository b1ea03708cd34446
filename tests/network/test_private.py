"""The routers of private networks, under guests that are namespaces."""

import socket
from contextlib import closing
from ipaddress import IPv4Address, IPv4Interface

import pytest

from aenv_cli.runtime.network import GATEWAY, Peering
from tests.network.harness import WEB, eventually, in_slot, only, talk
from tests.support.netns import needs_namespaces

pytestmark = needs_namespaces

APP, DB, THIRD = "10.89.0.2", "10.89.0.3", "10.89.0.4"
ONE, COPY = "1" * 20, "2" * 20


def peering(network, address):
    names = {"db": [IPv4Address(DB)]}
    return Peering(((network, IPv4Interface(f"{address}/24")),), lambda name: names.get(name, []))


def member(node, name, network, address, rules=None):
    guest = node.guest(name, rules)
    guest.namespace.ip(
        f"address add {address}/32 dev eth0", f"route add 10.89.0.0/24 via {GATEWAY} src {address}"
    )
    node.run(node.network.join(name, peering(network, address)))
    return guest


def listening(guest):
    udp = guest.namespace.socket(socket.SOCK_DGRAM)
    udp.bind(("", 9))
    return closing(udp)


def test_members_reach_only_their_own_network(world, node):
    closed = only()
    app, db = member(node, "app", ONE, APP, closed), member(node, "db", ONE, DB, closed)
    other_app, other_db = member(node, "app2", COPY, APP), member(node, "db2", COPY, DB)
    world.serve_name(db.namespace, 80, "db")
    world.serve_name(other_db.namespace, 80, "other")
    assert (app.resolve("DB"), app.resolve("web.test")) == ([DB], "REFUSED")
    with app.connect(DB) as connection:
        assert talk(connection) == ["db", APP]
    assert (other_app.fetch(DB), other_app.fetch(WEB), app.fetch(WEB)) == ("other", "web", None)
    assert node.guest("stranger").fetch(DB) is None


def test_a_member_cannot_forge_anothers_address(node):
    app, db = member(node, "app", ONE, APP), member(node, "db", ONE, DB)
    member(node, "third", ONE, THIRD)
    app.namespace.ip(f"address add {THIRD}/32 dev eth0", "address add 10.89.0.99/32 dev eth0")
    with listening(db) as udp:
        for source in (THIRD, "10.89.0.99", APP):
            app.send_datagram(source.encode(), (DB, 9), source)
        assert udp.recv(100) == APP.encode()


def test_a_connection_waits_for_its_peer_and_goes_on_in_new_slots(world, node):
    app, db = member(node, "app", ONE, APP), member(node, "db", ONE, DB)
    world.serve_name(db.namespace, 80, "db")
    with app.connect(DB) as connection:
        assert talk(connection) == ["db", APP]
        for name, guest in (("app", app), ("db", db)):
            guest.unplug()
            node.detach(name)
        app.plug(node.attach("app2"))
        node.run(node.network.join("app2", peering(COPY, APP)))
        connection.settimeout(0.3)
        with pytest.raises(TimeoutError):
            talk(connection)
        db.plug(node.attach("db2"))
        node.run(node.network.join("db2", peering(COPY, DB)))
        connection.settimeout(20)
        assert connection.recv(100).split() == [b"db", APP.encode()]


def test_a_machine_that_fails_to_replace_another_leaves_it_its_address(world, node):
    app, db = member(node, "app", ONE, APP), member(node, "db", ONE, DB)
    world.serve_name(db.namespace, 80, "old")
    world.serve_name(member(node, "rolled back", ONE, DB).namespace, 80, "new")
    assert app.fetch(DB) == "new"
    node.run(node.network.join("rolled back", Peering()))
    assert app.fetch(DB) == "old"


def test_nothing_stays_of_a_member(node):
    link = member(node, "app", ONE, APP).link
    assert APP in in_slot(link, "ip", "route") and (node.run_dir / "routers" / ONE).exists()
    node.run(node.network.join("app", Peering()))
    assert "10.89." not in in_slot(link, "ip", "route") and "peer" not in in_slot(link, "ip", "link")
    node.run(node.network.join("app", peering(COPY, APP)))
    node.detach("app")
    eventually(lambda: not any((node.run_dir / "routers").iterdir()))
