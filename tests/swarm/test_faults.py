"""A peer that is dead, slow or wrong is left alone after one try, and changes no byte."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

from aenv_cli.cluster import swarm
from aenv_cli.errors import Unsupported
from aenv_cli.runtime.storage.cache import BLOCK
from aenv_cli.runtime.storage.swarm import download, links, serving
from aenv_cli.runtime.storage.swarm.pace import Pace
from aenv_cli.runtime.storage.swarm.protocol import SWARM_SOCKET, Peer, Read, Region, Reply, Roster
from tests.storage.conftest import eventually
from tests.swarm.conftest import DATA
from tests.swarm.members import MIB


def flips_a_bit(handler, reply):
    handler.reply(200, reply[:-1] + bytes([reply[-1] ^ 1]))


def swaps_blocks(handler, reply):
    line, _, data = reply.partition(b"\n")
    handler.reply(200, line + b"\n" + data[BLOCK:] + data[:BLOCK])


def sends_too_little(handler, reply):
    handler.reply(200, reply[:-512])


def sends_other_blocks(handler, reply):
    handler.reply(200, Reply(sent=(1 << 256) - 1).line() + reply.partition(b"\n")[2])


def dies_halfway(handler, reply):
    handler.reply(200, reply[: len(reply) // 2], {"Content-Length": str(len(reply))})
    handler.close_connection = True


def hangs_up(handler, reply):
    handler.close_connection = True


def talks_nonsense(handler, reply):
    handler.reply(200, b"<html>\xff")


def is_an_older_release(handler, reply):
    handler.reply(404, b'{"error_code": "not_found"}')


def sends_without_end(handler, reply):
    handler.reply(200, reply, {"Content-Length": str(1 << 40)})
    while True:
        handler.wfile.write(bytes(MIB))


@pytest.mark.parametrize(
    "fault",
    [
        flips_a_bit,
        swaps_blocks,
        sends_too_little,
        sends_other_blocks,
        dies_halfway,
        hangs_up,
        talks_nonsense,
        is_an_older_release,
        sends_without_end,
    ],
)
def test_a_bad_peer_is_asked_once_and_the_next_one_serves(world, fault):
    bad, reader = world.cluster(2, world.author)
    world.read(bad, 0, 3 * MIB)
    chain, before = reader.open(world.layer), bad.reads
    chain.read_at(0, 1)
    bad.fault, before = fault, bad.reads
    assert chain.read_at(MIB, MIB) == DATA[MIB : 2 * MIB]
    assert chain.read_at(0, 3 * MIB) == DATA[: 3 * MIB]
    assert (bad.reads - before, reader.swarm.links.resting()) == (1, (bad.id,))
    assert reader.fetcher.fetched_bytes == 0


def test_a_peer_whose_layer_has_rotted_harms_nobody(world):
    with world.author.layers.path(world.layer).open("r+b") as file:
        file.seek(5 * MIB)
        file.write(b"rot")
    first, second = world.cluster(2, world.author)
    world.read(first)
    assert first.swarm.links.resting() == (world.author.id,)
    world.read(second)
    assert second.fetcher.fetched_bytes == 0


def stalls(handler, reply):
    with suppress(OSError):
        handler.rfile.read(1)  # Until the asker gives up.
    handler.close_connection = True


def trickles(handler, reply):
    handler.reply(200, b"", {"Content-Length": str(1 << 20)})
    while True:
        handler.wfile.write(b" ")
        time.sleep(0.01)


@pytest.mark.parametrize("fault", [stalls, trickles])
def test_a_node_that_hangs_rests_until_it_answers_a_probe(world, monkeypatch, fault):
    monkeypatch.setattr(links, "ANSWER_SECONDS", 0.3)
    world.author.fault, world.author.fails_all = fault, True
    (reader,) = world.cluster(1, world.author)
    world.read(reader)
    assert reader.swarm.links.resting() == (world.author.id,)
    assert len(world.author.requests) <= 3
    world.author.fault = None
    eventually(lambda: reader.swarm.sweep() or not reader.swarm.links.resting())


def test_a_peer_that_answers_probes_and_fails_reads_rests_longer_each_time(world, monkeypatch):
    now, own, peer = 0, links.Links(), world.author
    monkeypatch.setattr(links, "time", SimpleNamespace(monotonic=lambda: now))
    own.update(Roster(node="own", peers={peer.id: Peer(url=peer.url, headers={})}))
    peer.fault, failed_at = hangs_up, []
    for now in range(0, 200, 2):
        for node in own.due_for_probe():
            assert own.probe(node)
        if own.may_ask(peer.id):
            with pytest.raises(links.PeerFailed):
                own.ask(peer.id, Read(region=Region("key", 0), blocks=1, size=1))
            failed_at.append(now)
    assert failed_at == [0, 2, 4, 8, 16, 32, 64, 124, 184]


def test_a_peer_that_is_always_slow_rests(world, monkeypatch):
    (reader,) = world.cluster(1, world.author)
    monkeypatch.setattr(links, "SLOW_SECONDS", -1)
    chain = reader.open(world.layer)
    for offset in range(0, len(DATA), MIB // 2):
        assert chain.read_at(offset, 512) == DATA[offset : offset + 512]
    assert len(world.author.requests) == links.SLOW_ANSWERS


def test_a_busy_peer_is_passed_over_without_a_rest(world):
    world.author.fault, world.author.fails_all = lambda to, _: to.reply(200, Reply(is_busy=True).line()), True
    (reader,) = world.cluster(1, world.author)
    world.read(reader)
    assert (reader.swarm.received_bytes, reader.swarm.links.resting()) == (0, ())


def test_a_peer_whose_store_stalls_keeps_others_waiting_only_so_long(world, monkeypatch):
    stuck, reader = world.cluster(2)
    chains = [one.open(world.layer) for one in (stuck, reader)]
    asked, flowing, stream = threading.Event(), threading.Event(), stuck.remotes.stream
    stuck.remotes.stream = lambda location: (asked.set(), flowing.wait(), stream(location))[2]
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(chains[0].read_at, MIB, 512)
        asked.wait()
        monkeypatch.setattr(download, "PATIENCE_SECONDS", 0.7)
        try:
            assert chains[1].read_at(MIB, 512) == DATA[MIB:][:512]
        finally:
            flowing.set()
    assert waiting.result() == DATA[MIB:][:512]


@pytest.mark.parametrize("request_", [b"", b"{", b'{"verb": "read", "version": 2}', b'{"verb": "other"}'])
def test_a_request_that_is_not_understood_gets_no_answer(world, request_):
    assert world.author.answer(request_) == b""


def test_a_peer_serves_only_what_it_has(world):
    for layer in (None, "0" * 8 + "-0000" * 3 + "-" + "0" * 12, world.layer):
        request = Read(region=Region("../x", 1 << 60), blocks=1, size=5, layer=layer)
        assert Reply.model_validate_json(world.author.answer(request.model_dump_json().encode())).sent == 0


def test_a_peer_at_its_limit_reads_nothing_more_and_the_store_serves(world, monkeypatch):
    monkeypatch.setattr(serving, "BYTES_PER_SECOND", 1)
    first, second = world.cluster(2)
    world.read(first)
    world.read(second)
    assert 0 < first.swarm.served_bytes <= 2 * BLOCK  # Its first answer, with the blob's ending.
    assert second.swarm.links.resting() == ()


def test_a_pace_queues_briefly_and_saves_up_little(monkeypatch):
    now, pace = 1000, Pace(per_second=100)
    monkeypatch.setattr("aenv_cli.runtime.storage.swarm.pace.time", SimpleNamespace(monotonic=lambda: now))
    for now in (1000, 2000):  # noqa: B007
        *delays, last = [pace.reserve(8) for _ in range(5)]
        assert (delays, last) == (pytest.approx([0, 0, 0.06, 0.14]), None)


def test_a_node_relays_only_so_much(tmp_path, monkeypatch):
    async def check():
        relay, flowing, busy = swarm.Relay(tmp_path), asyncio.Event(), Reply(is_busy=True).line()
        with pytest.raises(Unsupported):  # As with the storage process of an older release.
            await relay.answer(b"{}")

        async def echo(reader, writer):
            await flowing.wait()
            writer.write(await reader.read())
            writer.close()

        async with await asyncio.start_unix_server(echo, tmp_path / SWARM_SOCKET):
            monkeypatch.setattr(swarm, "MAX_REQUESTS", 3)
            taken = [asyncio.create_task(relay.answer(b"x")) for _ in range(3)]
            await asyncio.sleep(0)
            assert await relay.answer(b"x") == busy
            flowing.set()
            assert await asyncio.gather(*taken) == [b"x"] * 3
            monkeypatch.setattr(swarm, "REQUESTS_PER_SECOND", 0.001)
            relay = swarm.Relay(tmp_path)
            assert [await relay.answer(b"x"), await relay.answer(b"x")] == [b"x", busy]

    asyncio.run(check())
