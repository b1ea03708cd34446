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


@contextmanager
def closed_node(world, address, home):
    env = {**SMALL, "AENV_NETWORK": "tap", "PYTHONPATH": str(CHECKOUT)}
    host = world.add_host(address)
    with scratch_node(home, env, template="tiny") as node:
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


def ask(app, line):
    """Run a line in the shell at the other end of the open connection."""
    return app.exec(["sh", "-c", 'echo "$0" >/dev/shm/in; timeout 60 head -n 1 /dev/shm/out', line]).text.strip()


def reaches(sandbox, host, port=5432):
    request = "GET / HTTP/1.0\\n\\n" if port == 80 else "echo yes; exit\\n"
    return bool(sh(sandbox, f"printf '{request}' | timeout 20 nc -w 10 {host} {port} 2>/dev/null || true"))


@pytest.fixture
def app(node, client):
    """The network `shop`, in which `app` holds a connection to `db`."""
    assert node.out("network", "create", "shop") == "shop"
    node.aenv("run", "-d", "--network", "shop", "--name", "db", "--alias", "Postgres", "tiny", "--", *SERVE)
    app = client.start("tiny", name="app", network="shop", timeout=0)
    eventually(lambda: reaches(app, "postgres"))
    sh(app, CONNECT)
    assert ask(app, "value=begun; echo $value") == "begun"
    return app


def test_a_connection_goes_on_in_each_fork_and_through_a_pause(node, client, app):
    copies = node.out("network", "fork", "shop", "-n", 2).split()
    apps = {name: client.sandbox(f"{name}-app") for name in copies} | {"shop": app}
    for name, one in apps.items():
        assert ask(one, f"echo $value-{name} >>/committed; echo $value") == "begun"
    node.aenv("network", "pause", "shop")
    assert {one.state for one in client.networks.get("shop").members} == {"paused"}
    app.resume()
    sh(app, "echo 'value=sent-to-a-paused-peer' >/dev/shm/in")
    node.aenv("network", "resume", "shop")
    assert ask(app, "echo $value") == "sent-to-a-paused-peer"
    for name, one in apps.items():
        assert sh(one, "echo 'cat /committed; exit' | nc db 5432") == f"begun-{name}"
    (alone,) = app.fork()
    with alone:
        assert "10.89." not in sh(alone, "ip address; ip route") and not reaches(alone, "10.89.0.2")


def test_a_pushed_snapshot_goes_on_in_another_home(world, node, app, tmp_path):
    node.aenv("network", "snapshot", "shop", "--name", "seeded")
    assert ask(app, "value=later; echo $value") == "later"
    node.aenv("push", "seeded", f"file://{tmp_path}/store/shop")
    with closed_node(world, "198.51.100.2", tmp_path / "home") as other:
        assert other.out("network", "start", f"file://{tmp_path}/store/shop", "--name", "trial") == "trial"
        assert ask(other.client.sandbox("trial-app"), "echo $value") == "begun"
        assert reaches(other.client.sandbox("trial-app"), "postgres")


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
    assert [one["name"] for one in json.loads(node.out("inspect", "web"))[0]["networks"]] == ["front", "back"]
    client.networks.disconnect("front", web)
    assert (reaches(web, "db.back"), reaches(web, WEB, 80)) == (True, False)
    db.stop(timeout=0)
    assert not reaches(web, "db")
    db.resume()  # It boots, and gets its address again.
    eventually(lambda: reaches(web, address))
    with pytest.raises(Conflict, match="has members: db, web"):
        client.networks.remove(back)


def test_without_tap_devices_a_network_runs_one_member(tmp_path):
    with scratch_node(tmp_path / "home", SMALL, template="tiny") as node:
        node.client.networks.create("shop")
        first = node.client.start("tiny", name="first", network="shop")
        with pytest.raises(Unsupported, match="second member of network shop, beside first"):
            node.client.start("tiny", network="shop")
        assert "10.89.0.2" in sh(first, "ip address")
        assert len(node.client.networks.fork("shop")[0].members) == 1
