"""Networks' names, addresses, copies and projects, on the stand-in VMM."""

import asyncio
import json

import pytest

from aenv_cli.client import AsyncClient, Client, CopyFailed
from aenv_cli.errors import Conflict, InvalidInput, LimitExceeded, NotFound
from tests.support.guests import sh
from tests.support.node import STAND_IN, scratch_node


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with scratch_node(tmp_path_factory.mktemp("networks") / "home", STAND_IN, template="tiny") as node:
        node.served = node.serve()
        yield node
        assert "Traceback" not in node.log()


@pytest.fixture
def client(node):
    yield node.client
    for network in node.client.networks.list():
        node.client.networks.remove(network, force=True)
    for snapshot in node.client.snapshots("snapshot"):
        node.client.remove_snapshot(snapshot)
    assert node.client.sandboxes() == []


@pytest.mark.parametrize(
    ("name", "subnet", "cause"),
    [
        ("two words", "", "cannot be a name"),
        ("bridge", "", "cannot be a network's name"),
        ("shop", "10.1.2.3/24", "not an IPv4 range"),
        ("shop", "10.1.0.0/30", "its prefix"),
        ("shop", "10.0.0.0/16", "overlaps 10.0.2.0/24"),
    ],
)
def test_a_bad_network_is_refused(client, name, subnet, cause):
    with pytest.raises(InvalidInput, match=cause):
        client.networks.create(name, subnet=subnet)
    assert client.networks.list() == []


def test_a_member_gets_a_free_address_or_a_reason(client):
    networks = client.networks
    small = networks.create("small", subnet="172.28.0.0/29")
    networks.create("twin", subnet="172.28.0.0/24")
    with pytest.raises(Conflict, match="already exists"):
        networks.create("small")
    with pytest.raises(InvalidInput, match="cannot be an alias"):
        client.start("tiny", network="small", aliases="two words")
    with pytest.raises(Conflict, match="subnets overlap"):
        client.start("tiny", network=["small", "twin"])
    first, late = client.start("tiny", network=small.id[:8]), client.start("tiny")
    with pytest.raises(Conflict, match="has the address"):
        networks.connect(small, late, address="172.28.0.2")
    networks.connect(small, late, address="172.28.0.4")
    for _ in range(3):
        client.start("tiny", network="small")
    with pytest.raises(LimitExceeded, match="is full"):
        client.start("tiny", network="small")
    first.remove()
    client.start("tiny", name="heir", network="small")
    assert networks.get(small).member("heir").address == "172.28.0.2"


def test_networks_that_share_a_member_are_copied_as_one(node, client):
    for name in ("front", "back", "apart"):
        node.aenv("network", "create", name, "--label", "exp=7")
    client.start("tiny", name="other", network="apart")
    client.start("tiny", name="web", network=["front", "back"])
    db = client.start("tiny", name="db", network="back", aliases="postgres")
    sh(db, "echo seeded >/dev/shm/rows")
    db.pause()

    name = node.out("network", "fork", "front")

    copy = json.loads(node.out("network", "inspect", name))
    assert (copy["joined"], copy["labels"]) == ([f"{name}-back"], {"exp": "7"})
    back = client.networks.get(f"{name}-back")
    assert {(one.name, one.aliases, one.state) for one in back.members} == {
        (f"{name}-web", ("web",), "running"),
        (f"{name}-db", ("db", "postgres"), "running"),
    }
    assert sh(client.sandbox(f"{name}-db"), "cat /dev/shm/rows") == "seeded"
    assert (db.refresh().state, len(client.sandboxes())) == ("paused", 5)
    (second,) = client.networks.fork(name)
    assert len(second.name) == len(name) and second.member("web").name == f"{second.name}-web"


def test_a_snapshot_starts_only_as_a_network_and_whole(client):
    networks = client.networks
    networks.create("shop")
    with pytest.raises(Conflict, match="has no members"):
        networks.snapshot("shop")
    client.start("tiny", name="db", network="shop")
    saved = networks.snapshot("shop", "seeded")
    with pytest.raises(InvalidInput, match="snapshot of a network"):
        client.start(saved)
    with pytest.raises(InvalidInput, match="not a network's snapshot"):
        networks.start("tiny")
    client.start("tiny", name="trial-db", network="shop")
    with pytest.raises(CopyFailed, match="trial-db"):
        networks.start(saved, name="trial")
    with pytest.raises(LimitExceeded, match="limit of 1024"):
        networks.fork("shop", 513)
    assert [one.name for one in networks.list()] == ["shop"]


def test_the_async_client_has_the_same_calls(node, client):
    async def main():
        async with AsyncClient("", home=node.home.root) as aio:
            shop = await aio.networks.create("shop")
            db = await aio.start("tiny", name="db")
            await aio.networks.connect(shop, db, aliases="postgres")
            assert (await aio.networks.pause(shop)).member("postgres").state == "paused"
            assert (await aio.networks.resume(shop)).member("db").state == "running"
            copies = await aio.networks.fork(shop) + await aio.networks.start(
                await aio.networks.snapshot(shop)
            )
            assert [one.member("postgres").state for one in copies] == ["running", "running"]
            await aio.networks.disconnect(shop, db)
            assert (await aio.networks.get(shop)).members == ()
            await aio.networks.remove(shop)
            await db.remove()
            assert len(await aio.networks.list()) == 2

    asyncio.run(main())


def test_a_project_has_networks_of_its_own(node, client, tmp_path):
    client.projects.share("tiny")
    keys = [client.keys.create("trainer", project=name).key for name in ("red", "blue")]
    red, blue = (Client(node.served.url, api_key=key, home=tmp_path) for key in keys)
    with red, blue:
        shop = red.networks.create("shop")
        db = red.start("tiny", name="db", network="shop")
        saved = red.networks.snapshot("shop")
        assert blue.networks.list() == []
        for refused in (blue.networks.get, blue.networks.fork, blue.networks.pause, blue.networks.remove):
            for reference in (shop.id, "shop", "red~shop"):
                with pytest.raises(NotFound):
                    refused(reference)
        blue.networks.create("shop")
        for refused in (
            lambda: blue.start("tiny", network=shop.id),
            lambda: blue.networks.connect("shop", db.id),
            lambda: blue.networks.start(saved),
        ):
            with pytest.raises(NotFound):
                refused()
        assert [one.name for one in client.networks.list()] == ["blue~shop", "red~shop"]
        with pytest.raises(Conflict, match="its own project"):
            client.start("tiny", network="red~shop")
        (copy,) = client.networks.fork("red~shop")
        assert red.networks.get(copy.id).member("db").state == "running"
        client.projects.set("red", quota={"sandboxes": 3})
        with pytest.raises(CopyFailed, match=r"1 of 2 copies .* quota"):
            red.networks.fork("shop", 2)
