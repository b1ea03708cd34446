"""Private networks in a cluster. Their members are placed, drained and recovered together."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from docker.errors import APIError

from aenv_cli.client import Port
from aenv_cli.errors import Conflict
from tests.cluster.harness import patiently
from tests.private_networks.test_guests import CONNECT, SERVE, ask, reaches
from tests.support.docker import engine_at
from tests.support.guests import sh
from tests.support.sdks import eventually

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def restart(cluster, **env):
    for host in cluster.hosts:
        host.stop()
        host.env |= env
    cluster.heal()


@pytest.fixture(scope="module")
def with_tap_devices(running_cluster):
    restart(running_cluster, AENV_NETWORK="tap")
    yield
    restart(running_cluster, AENV_NETWORK="none")


@pytest.fixture
def cluster(with_tap_devices, cluster):
    yield cluster
    cluster.heal()
    networks = cluster.hosts[0].remote.networks
    for network in patiently(networks.list):
        patiently(lambda network=network: networks.remove(network, force=True))


def shop_in(cluster):
    """Two gateways are asked at once. Return `app`, which holds a connection to `db`, and their node."""
    first, second, third = (host.remote for host in cluster.hosts)
    third.networks.create("shop")
    with ThreadPoolExecutor() as pool:
        db = pool.submit(first.start, "tiny", name="db", network="shop", main=SERVE, timeout=0)
        app = second.start("tiny", name="app", network="shop", timeout=0)
    eventually(lambda: reaches(app, "db"))
    sh(app, CONNECT)
    assert ask(app, "value=begun; echo $value") == "begun"
    owner = cluster.owner(app.id)
    assert cluster.owner(db.result().id) is owner
    return cluster.others(owner)[0].remote.sandbox(app.id), owner


def test_a_network_is_drained_and_copied_as_one_through_any_node(cluster):
    app, owner = shop_in(cluster)
    stranger = cluster.others(owner)[0].remote
    with pytest.raises(Conflict, match="already exists"):
        stranger.networks.create("shop")
    with pytest.raises(Conflict, match="has members"):
        stranger.networks.remove("shop")
    assert {one.state for one in stranger.networks.pause("shop").members} == {"paused"}
    stranger.networks.resume("shop")

    assert stranger.nodes.drain(owner.id) == (owner.id, 2, [])

    heir = cluster.owner("db")
    assert heir is not owner and len(heir.machines()) == 2
    assert ask(app, "echo $value") == "begun" and "recovery" not in app.refresh().raw
    saved = owner.remote.networks.snapshot("shop", "seeded")
    assert ask(app, "value=later; echo $value") == "later"
    (trial,) = owner.remote.networks.start(saved, name="trial")
    assert ask(owner.remote.sandbox("trial-app"), "echo $value") == "begun"
    owner.remote.networks.remove(trial, force=True)

    # A node that is closed to new sandboxes sends the copies elsewhere.
    owner.remote.nodes.uncordon()
    assert heir.api.post(f"/nodes/{heir.id}", json={"status": "draining"}).is_success
    (copy,) = owner.remote.networks.fork("shop")
    (node,) = {cluster.owner(one.sandbox_id) for one in copy.members}
    assert node is not heir
    assert ask(heir.remote.sandbox(copy.member("app").sandbox_id), "echo $value") == "later"


def test_a_dead_nodes_network_comes_back_from_one_moment(cluster):
    app, doomed = shop_in(cluster)
    witness = cluster.others(doomed)[0]
    witness.remote.networks.pause("shop", sync=True)
    witness.remote.networks.resume("shop")
    assert ask(app, "value=lost; echo $value") == "lost"
    unsaved = witness.remote.start("tiny", name="unsaved", network="shop", timeout=0)

    doomed.kill_node()

    eventually(lambda: "recovery" in patiently(app.refresh).raw)
    assert cluster.owner("db", asking=witness) is cluster.owner("app", asking=witness) is not doomed
    assert ask(app, "echo $value") == "begun"
    assert "lost with node" in unsaved.refresh().crash_reason
    assert {one.name for one in witness.remote.networks.get("shop").members} == {"app", "db"}

    cluster.heal()
    eventually(lambda: patiently(unsaved.refresh).state == "running")
    eventually(lambda: "10.89." not in sh(unsaved, "ip address"))
    witness.remote.networks.connect("shop", unsaved)
    assert set(doomed.machines()) == {one.sandbox_id for one in witness.remote.networks.get("shop").members}
    assert reaches(unsaved, "db") and ask(app, "echo $value") == "begun"


def test_dockers_networks_work_through_any_node(cluster):
    with ExitStack() as stack:
        first, second, third = (
            stack.enter_context(engine_at(f"unix://{host.home.docker_socket}")) for host in cluster.hosts
        )
        first.networks.create("shop")
        db = second.containers.run("tiny", SERVE, name="db", network="shop", detach=True)
        far = cluster.others(cluster.owner(db.id))
        near = stack.enter_context(engine_at(f"unix://{far[0].home.docker_socket}"))
        # Its port is wanted on the node that was asked, so the network comes there, and then stays.
        web = near.containers.run("tiny", SERVE, name="web", network="shop", ports={5432: None}, detach=True)
        assert cluster.owner(db.id) is cluster.owner(web.id) is far[0]
        eventually(lambda: reaches(far[1].remote.sandbox("web"), "db"))
        with pytest.raises(Conflict, match=r"cannot come from node .* publishes ports"):
            far[1].remote.start("tiny", network="shop", ports=[Port(80)])
        for engine in (first, second, third):
            shop = engine.networks.get("shop")
            shop.disconnect("db")
            assert [one.name for one in engine.networks.get("shop").containers] == ["web"]
            shop.connect("db", aliases=["postgres"])
            with pytest.raises(APIError, match="active endpoints"):
                shop.remove()
            assert not engine.networks.prune()["NetworksDeleted"]
        assert reaches(far[1].remote.sandbox("web"), "postgres")
        for container in (db, web):
            container.remove(force=True)
        third.networks.get("shop").remove()
        assert {one.name for one in first.networks.list()} == {"bridge", "none"}
