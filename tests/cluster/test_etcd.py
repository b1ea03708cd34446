"""The etcd client, the directory and placement, on a real etcd and with simulated hosts."""

import asyncio
import json
from collections import Counter
from dataclasses import replace

import pytest

from aenv_cli.bench.cluster import NODES, SANDBOXES, scale_rows
from aenv_cli.bench.etcd import ScratchEtcd
from aenv_cli.bench.simulation import PLATFORM, simulation
from aenv_cli.client.daemon import stop_node
from aenv_cli.cluster.etcd import Etcd, EtcdAway
from aenv_cli.cluster.membership.bootstrap import found_or_join
from aenv_cli.cluster.ownership import index
from aenv_cli.cluster.scheduling.placement import CHOICES, Need, Placement
from aenv_cli.cluster.schema import ALIVE, CONFIG, Entry, members_prefix, parse
from aenv_cli.config import Home, Settings
from aenv_cli.errors import Busy, Conflict, Incompatible, InvalidInput, RemoteError
from aenv_cli.runtime.private_networks.addresses import MEMBER_LIMIT
from aenv_cli.runtime.records import Membership
from tests.conftest import NOWHERE
from tests.support.etcd import needs_etcd, secured_etcd
from tests.support.guests import eventually
from tests.support.node import STAND_IN, scratch_node
from tests.support.servers import PASSWORD, USERNAME, Certificate

pytestmark = needs_etcd


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ScratchEtcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def simulate(server, request):
    def run(scenario, **options):
        async def main():
            async with simulation(server.url, prefix=f"/{request.node.name}", **options) as cluster:
                await scenario(cluster)

        asyncio.run(main())

    return run


def round_trip(settings: Settings, between=lambda: None) -> bytes:
    async def main():
        etcd = Etcd(settings)
        try:
            lease = await etcd.grant(60)
            await etcd.commit([etcd.put("key", "välue", lease)])
            between()
            await etcd.keep_alive(lease)
            return (await etcd.get("key")).value
        finally:
            await etcd.close()

    return asyncio.run(main())


def test_a_dead_endpoint_is_passed_over(server):
    assert round_trip(Settings(etcd=(NOWHERE, server.url))) == "välue".encode()
    with pytest.raises(EtcdAway, match=r"cannot reach etcd at http://127\.0\.0\.1:9"):
        round_trip(Settings(etcd=(NOWHERE,)))


@pytest.mark.parametrize(
    "url", ["127.0.0.1:2379", "ftp://host", "http://", "http://a:b", "http://me:secret@host"]
)
def test_a_wrong_endpoint_is_refused_without_showing_it(url):
    with pytest.raises(InvalidInput, match=r"^an etcd endpoint is not a plain URL$"):
        Etcd(Settings(etcd=(url,)))


def test_tls_and_a_login_that_outlasts_a_restart(tmp_path):
    tls = Certificate.create(tmp_path / "tls")
    with secured_etcd(tmp_path, tls, client_certificates=False) as server:
        good = Settings(etcd=(server.url,), etcd_ca=str(tls.cert), etcd_user=USERNAME, etcd_password=PASSWORD)
        assert round_trip(good, lambda: (server.kill(), server.start())) == "välue".encode()
        for wrong in ({"etcd_password": "guess"}, {"etcd_user": ""}, {"etcd_prefix": "/other"}):
            with pytest.raises(RemoteError, match="refuses"):
                round_trip(replace(good, **wrong))
        with pytest.raises(EtcdAway, match="CERTIFICATE_VERIFY_FAILED"):
            round_trip(replace(good, etcd_ca=""))


def test_a_client_certificate(tmp_path):
    tls = Certificate.create(tmp_path / "tls")
    with secured_etcd(tmp_path, tls, client_certificates=True) as server:
        anonymous = Settings(etcd=(server.url,), etcd_ca=str(tls.cert))
        assert round_trip(replace(anonymous, etcd_cert=str(tls.cert), etcd_key=str(tls.key)))
        with pytest.raises(EtcdAway):
            round_trip(anonymous)


def test_a_node_stays_out_of_the_wrong_cluster(simulate, tmp_path):
    home, settings = Home.at(tmp_path), Settings(store="s3://bucket/one")

    async def scenario(cluster):
        etcd = cluster.etcd
        config = await found_or_join(etcd, home, settings)
        assert await found_or_join(etcd, home, settings) == config
        with pytest.raises(Conflict, match="store is s3://bucket/one"):
            await found_or_join(etcd, home, Settings(store="s3://bucket/two"))
        await etcd.commit([etcd.put(CONFIG, json.dumps({"version": 3}))])
        with pytest.raises(Incompatible, match="has version 3"):
            await found_or_join(etcd, home, settings)
        await etcd.commit([etcd.delete(CONFIG)])
        with pytest.raises(Conflict, match=f"belongs to cluster {config.id}"):
            await found_or_join(etcd, home, settings)

    simulate(scenario)


def test_a_stale_write_and_a_takeover_from_the_living_fail(simulate):
    async def scenario(cluster):
        owner, other = await cluster.add_nodes(2)
        await cluster.fill(1)
        found = await cluster.index.get(cluster.ids[0])
        owner, other = (owner, other) if found.entry.node == owner.id else (other, owner)
        moved = found.entry.model_copy(update={"node": other.id, "token": 2})
        absent = cluster.members.is_still_absent(owner.id, cluster.members.states[owner.id].revision)
        assert not await cluster.index.write(found, moved, only_if=absent)
        await cluster.etcd.commit([cluster.etcd.delete(ALIVE + owner.id)])
        assert await cluster.index.write(found, moved, only_if=absent)
        assert not await cluster.index.write(found, found.entry)
        assert not await cluster.index.write(found, None)
        assert [len(await cluster.index.owned_by(one.id)) for one in (owner, other)] == [0, 1]

    simulate(scenario)


def test_an_outage_of_etcd_restarts_the_wait_for_a_takeover(simulate, server):
    async def scenario(cluster):
        (member,) = await cluster.add_nodes(1, lease_seconds=0)
        await cluster.etcd.commit([cluster.etcd.delete(ALIVE + member.id)])
        await cluster.members.refresh()
        assert cluster.members.states[member.id].is_dead
        server.kill()
        with pytest.raises(EtcdAway):
            await cluster.members.refresh()
        assert not cluster.members.states[member.id].is_dead

    try:
        simulate(scenario)
    finally:
        server.kill()
        server.start()


@pytest.mark.parametrize("newest_first", [True, False])
def test_pages_miss_nothing_and_each_reads_a_bounded_part(simulate, monkeypatch, newest_first):
    monkeypatch.setattr(index, "SCAN_LIMIT", 150)

    async def scenario(cluster):
        await cluster.add_nodes(2)
        await cluster.fill(500)
        for step, limit in ((1, 100), (170, 100), (7, 3)):
            listed, past = [], None
            while True:
                before = cluster.etcd.keys_read
                rows, past = await cluster.index.page(
                    lambda row, step=step: int(row.options.metadata["number"]) % step == 0,
                    limit,
                    newest_first=newest_first,
                    past=past,
                )
                assert len(rows) <= limit
                assert cluster.etcd.keys_read - before <= 404
                listed += [(row.started_at, row.id) for row in rows]
                if not past:
                    break
            assert listed == sorted(listed, reverse=newest_first)
            assert sorted(id_ for _, id_ in listed) == sorted(cluster.ids[::step])

    simulate(scenario)


def test_gateways_that_place_at_once_do_not_herd(simulate):
    async def scenario(cluster):
        await cluster.add_nodes(20)

        async def burst(gateway):
            member = await gateway.choose(Need())
            with gateway.sending(member):
                await asyncio.sleep(0.2)  # No host reports any of them meanwhile.
            return member.id

        gateways = [Placement(cluster.members, cluster.load_of) for _ in range(4)]
        shares = Counter(await asyncio.gather(*(burst(one) for one in gateways for _ in range(100))))
        assert len(shares) == 20
        assert max(shares.values()) <= 28
        assert cluster.hosts_asked == 400 * (CHOICES + 1)

    simulate(scenario)


def test_placement_fills_every_host_and_then_says_so(simulate):
    async def scenario(cluster):
        fitting = await cluster.add_nodes(12)
        await cluster.add_nodes(1, cordoned=True)
        (foreign,) = await cluster.add_nodes(1, platform=PLATFORM.model_copy(update={"cpu": "other"}))
        assert foreign not in await cluster.placement.spread(Need(platform=PLATFORM), 100)
        for _ in range(26):
            await cluster.create()
        assert cluster.running == {member.id: 2 for member in (*fitting, foreign)}
        with pytest.raises(Busy, match="no node of the cluster has room"):
            await cluster.create()
        assert await cluster.placement.choose(Need(platform=PLATFORM, needs_room=False)) in fitting

    simulate(scenario, capacity=2)


@pytest.mark.parametrize(
    ("nodes", "sandboxes"), [(20, 1000), pytest.param(NODES, SANDBOXES, marks=pytest.mark.long)]
)
@pytest.mark.timeout(1200)
def test_no_request_reads_more_keys_as_the_cluster_grows(tmp_path, nodes, sandboxes):
    rows = scale_rows(tmp_path, nodes, sandboxes, rounds=nodes // 2)
    for row in rows:
        print(*row.as_cells(), sep=" | ")
    # A page of 100, and one to learn that there are more: an index key and an entry for each.
    assert next(row.figure for row in rows if row.unit == "keys") <= 202


def test_ls_follows_the_pages_of_a_cluster_too_large_for_one(server, simulate, request, tmp_path):
    (store := tmp_path / "store").mkdir()
    with scratch_node(tmp_path / "node", {"AENV_ETCD_PREFIX": f"/{request.node.name}"}) as node:
        node.serve("--etcd", server.url, "--store", store.as_uri())

        async def scenario(cluster):
            await cluster.add_nodes(1)
            await cluster.fill(index.SCAN_LIMIT + 1)
            listed = node.out("ls", "-q").split()
            # Or the teardown would ask the simulated host to remove them.
            await cluster.etcd.commit([{"request_delete_range": cluster.etcd.under("newest/")}])
            assert sorted(listed) == sorted(cluster.ids)

        simulate(scenario)


def test_a_full_network_changes_its_owner_in_one_write_unless_it_is_growing(simulate):
    def on(entry, *networks):
        joined = [Membership(network_id=one, network_name=one, address="10.89.0.2/24") for one in networks]
        options = entry.sandbox.options.model_copy(update={"networks": tuple(joined)})
        return entry.model_copy(update={"sandbox": entry.sandbox.but(options=options)})

    async def scenario(cluster):
        etcd, entries = cluster.etcd, cluster.index
        (owner,) = await cluster.add_nodes(1)
        await cluster.fill(MEMBER_LIMIT + 1)
        _, bridge, front, *back = await entries.owned_by(owner.id)
        joins = [(bridge, "front", "back"), (front, "front"), *((one, "back") for one in back)]
        assert await entries.write_all([(one, on(one.entry, *networks)) for one, *networks in joins])
        alone, group = sorted(index.groups_among((await entries.owned_by(owner.id))[::-1]), key=len)
        assert (len(alone), len(group)) == (1, MEMBER_LIMIT)

        def is_only_on(node):
            return etcd.commit(
                [], only_if=etcd.only_under(members_prefix("back"), members_prefix("back", node))
            )

        assert [bool(await is_only_on(node)) for node in ("0", owner.id, "z")] == [False, True, False]
        moves = [(one, one.entry.model_copy(update={"node": "z"})) for one in group]
        is_whole, hold = await entries.is_whole(group), members_prefix("front", owner.id) + "hold"
        await etcd.commit([etcd.put(hold)])
        assert not await entries.write_all(moves, only_if=is_whole)
        with pytest.raises(Busy, match="getting another member"):
            await entries.is_whole(group)
        await etcd.commit([etcd.delete(hold)])
        assert await entries.write_all(moves, only_if=is_whole)
        assert await is_only_on("z")

    simulate(scenario)


@pytest.mark.long
def test_a_home_brings_its_networks_and_their_checkpoints_are_of_one_moment(server, request, tmp_path):
    (store := tmp_path / "store").mkdir()
    env = {**STAND_IN, "AENV_ETCD_PREFIX": f"/{request.node.name}"}
    with scratch_node(tmp_path / "node", env, template="tiny") as node:
        client = node.client
        client.networks.create("shop")
        for _ in range(2):
            client.start("tiny", network="shop")
        stop_node(node.home)
        node.serve("--etcd", server.url, "--store", store.as_uri(), env={"AENV_CHECKPOINT_SECONDS": "1"})
        assert len(client.networks.resume("shop").members) == 2

        def saved():
            items = asyncio.run(read_entries(server.url, env["AENV_ETCD_PREFIX"]))
            return [parse(Entry, item).saved for item in items]

        first = eventually(lambda: all(now := saved()) and now)
        later = eventually(lambda: (now := saved()) != first and now)
        assert all(old != new for old, new in zip(first, later, strict=True))


async def read_entries(url, prefix):
    etcd = Etcd(Settings(etcd=(url,), etcd_prefix=prefix))
    try:
        return await etcd.read(etcd.under("sandboxes/"))
    finally:
        await etcd.close()
