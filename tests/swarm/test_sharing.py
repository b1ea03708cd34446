"""Who fetches what, among peers that work."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from aenv_cli.errors import AenvError
from aenv_cli.overlaybd import Layer, LayerWriter
from aenv_cli.overlaybd.compaction import PlainExport
from aenv_cli.overlaybd.layer import unwrap
from aenv_cli.registry.layers import RemoteBlob, location_for
from aenv_cli.registry.objects import blob_key
from aenv_cli.registry.oci import digest_of
from aenv_cli.registry.stores import collect_store, delete_snapshot
from aenv_cli.runtime.storage.cache import BLOCK
from aenv_cli.runtime.storage.swarm import tracker
from aenv_cli.runtime.storage.swarm.arrivals import Arrivals
from aenv_cli.runtime.storage.swarm.protocol import EXTRA_BLOCKS, Announce, Locate, Peer, Region, Roster
from aenv_cli.runtime.storage.swarm.ring import Ring
from tests.registry.hosts import DISK_SIZE, LOCAL, manifest_of
from tests.storage.conftest import eventually
from tests.support.layers import MemorySource, exported, in_tar
from tests.support.servers import Certificate
from tests.swarm.conftest import DATA
from tests.swarm.members import MIB

# What only the store has: the blob's ending and its table.
INDEXES = 3 * BLOCK
REGION = Region("key", 0)


def from_store(*members) -> int:
    return sum(one.fetcher.fetched_bytes for one in members)


def test_the_second_node_reads_what_the_first_has_fetched(world):
    first, second, third = world.cluster(3)
    world.read(first)
    assert first.swarm.received_bytes == 0
    world.read(second)
    assert 0 < from_store(second) < BLOCK  # The table, which the first did not need.
    for path in world.store_folder.glob("*/*"):
        path.unlink()
    world.read(third)
    assert third.fetcher.requests == 0


@pytest.mark.parametrize("agree", [True, False], ids=["one roster", "rosters that differ"])
def test_nodes_that_read_at_once_fetch_each_block_about_once(world, agree):
    members = world.cluster(5)
    for number, member in enumerate(members):
        member.slow_down_store(0.01)
        if not agree:
            member.meet([one for one in members if one is not members[number - 1]], world.store)

    def read(seed):
        chain, rng = members[seed % 5].open(world.layer), random.Random(seed)
        for _ in range(12):
            offset, length = rng.randrange(len(DATA)), rng.choice([1, BLOCK, MIB])
            assert chain.read_at(offset, length)[: len(DATA) - offset] == DATA[offset : offset + length]
        assert chain.read_at(0, len(DATA)) == DATA

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(read, range(10)))
    # A wait in a circle would have ended in a rest.
    assert [one.swarm.links.resting() for one in members] == [()] * 5
    if agree:
        assert from_store(*members) < 1.25 * len(DATA)


def test_a_peer_adds_some_of_what_its_own_guests_have_read_nearby(world):
    first, second = world.cluster(2)
    offsets = range(BLOCK, 8 * MIB, 5 * BLOCK)
    chains = [one.open(world.layer) for one in (first, second)]
    for chain in chains:
        before = first.reads, second.swarm.received_bytes
        for offset in offsets:
            assert chain.read_at(offset, 512) == DATA[offset : offset + 512]
    assert EXTRA_BLOCKS < len(offsets) < 2 * EXTRA_BLOCKS
    assert first.reads - before[0] == 2
    assert second.swarm.received_bytes - before[1] == len(offsets) * BLOCK


def test_a_node_that_joins_later_learns_what_the_others_have(world):
    (first,) = world.cluster(1)
    world.read(first)
    later = world.cluster(4, first)
    ring, members = first.swarm.links.ring, {one.id: one for one in (first, *later)}

    def is_known(key, first_block, _):
        region = Region(key, first_block // 256)
        return region in members[ring.tracker(region)].swarm._tracker._regions

    eventually(lambda: all(is_known(*held) for held in first.cache.held()))
    world.read(later[0])
    assert from_store(later[0]) < BLOCK


def test_the_node_that_pushed_a_layer_serves_it_from_its_file_and_only_once(world):
    members = world.cluster(3, world.author)
    for member in members:
        world.read(member)
    assert from_store(*members) < INDEXES
    assert world.author.swarm.served_bytes == pytest.approx(len(DATA), abs=INDEXES)
    assert world.author.cache.size == 0


def test_blocks_that_a_peer_has_dropped_come_from_the_store(world):
    first, second = world.cluster(2, world.author)
    world.read(first)
    first.cache.shrink(6 * MIB)
    world.author.layers.path(world.layer).unlink()
    world.author.swarm.sweep()
    world.read(second)
    assert MIB < from_store(second) < 9 * MIB
    assert second.swarm.links.resting() == ()


def test_a_cache_without_room_changes_no_byte(world):
    members = [world.member(cache_bytes=0), world.member(cache_bytes=MIB)]
    world.meet(*members, world.author)
    for member in members:
        world.read(member, 7 * MIB, 2 * MIB)


def without_hashes(world):
    path = world.store_folder / "snapshots/s.json"
    root = json.loads(path.read_text())
    del root["blobs"][world.layer]["hashes"]
    path.write_text(json.dumps(root))


def newer_hashes(world):
    path = world.store_folder / "snapshots/s.json"
    root = json.loads(path.read_text())
    root["blobs"][world.layer]["hashes"]["version"] = 2
    path.write_text(json.dumps(root))


def without_table(world):
    next(world.store_folder.glob("hashes/*")).unlink()


def damaged_table(world):
    path = next(world.store_folder.glob("hashes/*"))
    path.write_bytes(path.read_bytes()[::-1])


@pytest.mark.parametrize("spoil", [without_hashes, newer_hashes, without_table, damaged_table])
def test_blocks_that_cannot_be_checked_are_not_taken_from_a_peer(world, spoil):
    spoil(world)
    first, second = world.cluster(2, world.author)
    world.read(first)
    world.read(second)
    assert second.swarm.received_bytes < INDEXES
    assert second.swarm.links.resting() == ()


def test_a_blob_outside_the_clusters_store_is_not_shared(world):
    first, second = members = [world.member(), world.member()]
    for member in members:
        member.meet(members, "s3://another/store")
        world.read(member, 0, MIB)
    assert second.swarm.received_bytes == first.reads == 0


def test_a_project_that_names_a_blob_of_the_clusters_store_gets_none_of_it(world, tmp_path):
    first, second = world.cluster(2, world.author)
    world.read(first)
    (copy,) = second.layers.copies(world.layer)
    for url in (tmp_path.as_uri(), world.store):
        forged = copy.model_copy(update={"location": location_for("project", url)})
        second.layers.add_copy(layer := str(uuid4()), forged)
        with pytest.raises(AenvError, match="nothing is known of how to reach"):
            second.open(layer)
        # Nor where the cluster's store has that layer too.
        assert [second.swarm.copy_of(world.layer, one) for one in (copy, forged)] == [copy, None]
    assert second.swarm.received_bytes == 0


def test_peers_speak_tls_and_check_the_certificate(world, tmp_path):
    tls = Certificate.create(tmp_path / "tls")
    first, trusting, wary = members = [world.member(tls=tls) for _ in range(3)]
    for member in members:
        member.meet(members, world.store, authority="" if member is wary else str(tls.cert))
    for member in members:
        world.read(member, 0, MIB)
    assert trusting.swarm.received_bytes >= MIB
    assert wary.swarm.received_bytes == 0
    assert first.swarm.links.resting() == ()


def test_hashes_outlive_an_older_releases_push(world):
    member = world.member()
    without_hashes(world)
    member.pull(f"{world.store}/s")
    assert member.layers.copies(world.layer)[0].hashes
    (other := world.member()).push(manifest_of(world.layer), f"{world.store}/again")
    assert other.layers.copies(world.layer)[0].hashes == member.layers.copies(world.layer)[0].hashes


def test_a_blob_in_another_tools_form_is_shared_too(world, tmp_path):
    author, layer = world.author, world.author.new_layer(DATA[: 2 * MIB])
    blob = in_tar(exported(author.layers.path(layer), algorithm="lz4", block_size=4096))
    (path := tmp_path / "elsewhere" / blob_key(digest_of(blob))).parent.mkdir(parents=True)
    path.write_bytes(blob)
    location = path.parents[1].as_uri()
    author.layers.add_copy(layer, RemoteBlob(location=location, digest=digest_of(blob), size=len(blob)))
    author.layers.path(layer).unlink()
    author.push(manifest_of(layer), f"{world.store}/s", holder=author.id)
    first, second = world.cluster(2, author)
    for member in (first, second):
        assert member.open(layer).read_at(0, 2 * MIB) == DATA[: 2 * MIB]
    assert from_store(second) < INDEXES


def test_a_table_goes_with_its_blob(world):
    assert collect_store(world.store, LOCAL).objects == 0
    assert list(world.store_folder.glob("hashes/*"))
    delete_snapshot(f"{world.store}/s", LOCAL)
    collect_store(world.store, LOCAL)
    assert not list(world.store_folder.glob("*/*"))


@pytest.mark.parametrize("seed", range(8))
def test_a_layers_file_yields_the_bytes_of_its_export(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "layer"
    with LayerWriter(path, uuid=str(uuid4()), parent_uuid=str(uuid4()), size=DISK_SIZE) as writer:
        for slot in rng.sample(range(400), 30 * seed):
            offset, length = slot * 8192, rng.choice([512, 4096, 8192])
            writer.add(offset, rng.randbytes(length)) if slot % 5 else writer.add_zeros([offset], [length])
    plain = unwrap(MemorySource(exported(path, parent_uuid="")))
    with Layer.open(path) as layer:
        export = PlainExport(layer)
        assert export.read_at(0, export.size + 1) == plain.read_at(0, plain.size + 1)
        for _ in range(50):
            extent = rng.randrange(plain.size + 100), rng.randrange(50_000)
            assert export.read_at(*extent) == plain.read_at(*extent)


def test_a_crowd_forms_a_tree_in_which_no_node_serves_many():
    random.seed(0)
    one = tracker.Tracker()
    replies = [one.answer(Locate(node=str(n), region=REGION, blocks=7)) for n in range(1000)]
    assert replies[0].sources == {}
    sources = [int(*reply.sources) for reply in replies[1:]]
    assert all(source < number for number, source in enumerate(sources, 1))
    assert max(map(sources.count, sources)) < 20


def test_a_later_try_is_sent_only_to_earlier_nodes_and_a_tracker_is_bounded(monkeypatch):
    one = tracker.Tracker()
    _, second, _ = (one.answer(Locate(node=node, region=REGION, blocks=3)) for node in "abc")
    again = Locate(node="b", region=REGION, blocks=3, ticket=second.ticket, lacking="a")
    assert one.answer(again).sources == {}
    monkeypatch.setattr(tracker, "MAX_CLAIMS", 10)
    one.answer(Announce(node="a", held=[(Region("other", n), 1) for n in range(10)]))
    assert one.answer(Locate(node="d", region=REGION, blocks=3)).sources == {}


def test_a_node_that_has_left_is_not_named_until_it_returns():
    one = tracker.Tracker()
    one.answer(Announce(node="a", held=[(REGION, 1)]))
    for members, sources in [("", {"a": 1}), ("a", {"a": 1}), ("", {}), ("b", {}), ("ab", {"a": 1})]:
        one.note_members(members)
        assert one.answer(Locate(node="own", region=REGION, blocks=1)).sources == sources


def test_a_request_waits_only_for_a_lower_ticket():
    arrivals = Arrivals()
    with arrivals.expect(REGION, 0b110) as arrival:
        arrivals.note(arrival, ticket=5, cached=0b100)
        assert [arrivals.wait(REGION, 0b111, ticket, 0) for ticket in (0, 4, 5, 6)] == [0, 0, 0, 0b010]


def test_a_node_that_joins_takes_only_its_share_of_the_regions():
    def trackers(count):
        peers = {str(n): Peer(url="", headers={}) for n in range(1, count)}
        ring = Ring(Roster(node="0", peers=peers))
        return [ring.tracker(Region("key", n)) for n in range(2000)]

    moved = [new for old, new in zip(trackers(20), trackers(21), strict=True) if old != new]
    assert set(moved) == {"20"}
    assert len(moved) < 200
