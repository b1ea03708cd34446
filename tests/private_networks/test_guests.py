"""Real guests on private networks, in a closed host, through the command line and the Python API."""

import json
from contextlib import contextmanager

import pytest

from aenv_cli.errors import Conflict, Unsupported
from tests.support.guests import eventually, sh
from tests.support.netns import closed_world, needs_namespaces
from tests.support.node import AENV, CHECKOUT, SMALL, scratch_node

pytestmark = needs_namespaces

WEB = "203.0.113.10"
# A shell for each connection. Its variables stand for a transaction that is under way.
SERVE = ["nc", "-ll", "-p", "5432", "-e", "sh"]
CONNECT = "cd /dev/shm; mkfifo in out; nc db 5432 0<>in 1<>out 2>/dev/null &"
# A member that went on for longer than its peer would make a copy skip or repeat a number.
STREAM = """(while :; do echo "echo $((n += 1)) >>/dev/shm/numbers"; usleep 50000; done |
    nc db 5432) >/dev/null 2>&1 &"""
ECHO = """import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("", 7))
while True:
    server.sendto(*server.recvfrom(9000))
"""
ASK_ECHO = """import os, socket
client, data = socket.socket(type=socket.SOCK_DGRAM), os.urandom(4000)
client.settimeout(10)
client.sendto(data, ("echo", 7))
assert client.recv(9000) == data
"""


@contextmanager
def closed_node(world, address, home, template="tiny"):
    env = {**SMALL, "AENV_NETWORK": "tap", "PYTHONPATH": str(CHECKOUT)}
    host = world.add_host(address)
    with scratch_node(home, env, template=template) as node:
        node.use(host.command(*AENV))
        yield node
        assert "Traceback" not in node.log()
    assert not list(node.home.run.glob("routers/*"))


@pytest.fixture(scope="module")
def world():
    with closed_world() as world:
        world.serve_name(world.add_host(WEB), 80, "web")
        yield world


@pytest.fixture(scope="module")
def node(world, tmp_path_factory):
    with closed_node(world, "198.51.100.1", tmp_path_factory.mktemp("networks") / "home") as node:
        yield node


@pytest.fixture
def client(node):
    yield node.client
    for network in node.client.networks.list():
        node.client.networks.remove(network, force=True)
    node.client.volumes.prune(every=True)


def ask(app, line):
    """Run a line in the shell at the other end of the open connection."""
    return app.exec(
        ["sh", "-c", 'echo "$0" >/dev/shm/in; timeout 60 head -n 1 /dev/shm/out', line]
    ).text.strip()


def reaches(sandbox, host, port=5432):
    request = "GET / HTTP/1.0\\n\\n" if port == 80 else "echo yes; exit\\n"
    return bool(sh(sandbox, f"printf '{request}' | timeout 20 nc -w 10 {host} {port} 2>/dev/null || true"))


def lines_of(db):
    return [*map(int, sh(db, "cat /dev/shm/numbers 2>/dev/null; true").split())]


@pytest.fixture
def app(node, client):
    """The network `shop`, in which `app` holds a connection to `db`."""
    assert node.out("network", "create", "shop") == "shop"
    client.volumes.create("data", size_mb=64)
    placed = "--network", "shop", "--name", "db", "--alias", "Postgres", "--volume", "/data=data"
    node.aenv("run", "-d", *placed, "tiny", "--", *SERVE)
    app = client.start("tiny", name="app", network="shop", timeout=0)
    eventually(lambda: reaches(app, "postgres"))
    sh(app, CONNECT)
    assert ask(app, "value=begun; echo seeded >/data/rows; echo $value") == "begun"
    return app


def test_a_connection_goes_on_in_each_fork_and_through_a_pause(node, client, app):
    sh(app, STREAM)
    eventually(lambda: lines_of(client.sandbox("db")))
    copies = node.out("network", "fork", "shop", "-n", 2).split()
    for db in map(client.sandbox, ("db", *(f"{name}-db" for name in copies))):
        before = len(lines_of(db))
        eventually(lambda db=db, before=before: len(lines_of(db)) > before)
        assert (lines := lines_of(db)) == [*range(1, len(lines) + 1)]
    apps = {name: client.sandbox(f"{name}-app") for name in copies} | {"shop": app}
    for name, one in apps.items():
        assert ask(one, f"echo $value-{name} >>/data/rows; echo $value") == "begun"
    node.aenv("network", "pause", "shop")
    assert {one.state for one in client.networks.get("shop").members} == {"paused"}
    app.resume()
    sh(app, "echo 'value=sent-to-a-paused-peer' >/dev/shm/in")
    node.aenv("network", "resume", "shop")
    assert ask(app, "echo $value") == "sent-to-a-paused-peer"
    for name, one in apps.items():
        assert sh(one, "echo 'cat /data/rows; exit' | nc db 5432") == f"seeded\nbegun-{name}"
        assert sh(one, "hostname -i") == "10.89.0.3"
    (alone,) = app.fork()
    with alone:
        assert "10.89." not in sh(alone, "ip address; ip route; hostname -i") and not reaches(
            alone, "10.89.0.2"
        )


@pytest.mark.long
def test_a_pushed_snapshot_goes_on_in_another_home(world, node, app, tmp_path):
    node.aenv("network", "snapshot", "shop", "--name", "seeded")
    assert ask(app, "value=later; echo $value") == "later"
    node.aenv("push", "seeded", f"file://{tmp_path}/store/shop")
    with closed_node(world, "198.51.100.2", tmp_path / "home") as other:
        assert other.out("network", "start", f"file://{tmp_path}/store/shop", "--name", "trial") == "trial"
        assert ask(other.client.sandbox("trial-app"), "echo $value $(cat /data/rows)") == "begun seeded"
        assert reaches(other.client.sandbox("trial-app"), "postgres")


@pytest.mark.long
def test_traffic_outlives_the_node_and_the_next_one_has_the_names(node, client, app):
    sh(client.sandbox("db"), "echo 0 >/dev/shm/count")
    sh(app, "(while :; do echo 'echo . >>/dev/shm/count' >/dev/shm/in; sleep 0.1; done) >/dev/null 2>&1 &")
    node.kill()
    db = node.client.sandbox("db")
    before = sh(db, "wc -l </dev/shm/count")
    eventually(lambda: sh(db, "wc -l </dev/shm/count") != before)
    assert ask(app, "echo $value") == "begun"
    eventually(lambda: reaches(app, "db"))


def test_a_sandbox_reaches_only_its_own_networks_and_an_internal_one_has_no_way_out(node, client):
    client.networks.create("front")
    back = client.networks.create("back", internal=True)
    db = client.start("tiny", name="db", network="back", main=SERVE, timeout=0)
    web = client.start("tiny", name="web", network="front", timeout=0)
    address = client.networks.get(back).member("db").address
    assert (reaches(web, "db"), reaches(web, address), reaches(web, WEB, 80)) == (False, False, True)
    assert not reaches(db, WEB, 80)
    node.aenv("network", "connect", "back", "web")
    assert (reaches(web, "db"), reaches(web, WEB, 80)) == (True, True)
    # Its probes are UDP, and only their target refuses them.
    assert address in sh(web, "traceroute -n -q 1 -f 9 -m 9 -w 20 db").splitlines()[-1]
    assert sh(db, "hostname -i") == address
    assert [one["name"] for one in json.loads(node.out("inspect", "web"))[0]["networks"]] == ["front", "back"]
    client.networks.disconnect("front", web)
    assert (reaches(web, "db.back"), reaches(web, WEB, 80)) == (True, False)
    db.stop(timeout=0)
    assert not reaches(web, "db")
    db.resume()  # It boots, and gets its address again.
    eventually(lambda: reaches(web, address))
    with pytest.raises(Conflict, match="has members: db, web"):
        client.networks.remove(back)


@pytest.mark.long
def test_without_tap_devices_a_network_runs_one_member(tmp_path):
    with scratch_node(tmp_path / "home", SMALL, template="tiny") as node:
        node.client.networks.create("shop")
        first = node.client.start("tiny", name="first", network="shop")
        with pytest.raises(Unsupported, match="second member of network shop, beside first"):
            node.client.start("tiny", network="shop")
        assert "10.89.0.2" in sh(first, "ip address")
        assert len(node.client.networks.fork("shop")[0].members) == 1


@pytest.mark.long
def test_datagrams_go_both_ways_in_a_fork(world, tmp_path):
    with closed_node(world, "198.51.100.3", tmp_path / "home", "base") as node:
        client = node.client
        client.networks.create("pair", internal=True)
        client.start("base", network="pair", aliases="echo", main=["python3", "-c", ECHO])
        asker = client.start("base", name="asker", network="pair")
        eventually(lambda: asker.exec(["python3", "-c", ASK_ECHO]).ok)
        (copy,) = client.networks.fork("pair")
        client.networks.remove("pair", force=True)
        client.sandbox(copy.member("asker").sandbox_id).exec(["python3", "-c", ASK_ECHO], check=True)


@pytest.mark.long
def test_the_bench_gives_a_figure(node):
    (row,) = json.loads(node.out("bench", "networks", "--quick", "--output", "json"))["rows"]
    assert row["figure"] > 0
