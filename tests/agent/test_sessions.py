"""The stream survives broken connections, and snapshots taken at any byte."""

import asyncio
import contextlib
import random
import socket

import pytest

from aenv_cli.errors import GuestUnresponsive
from aenv_cli.runtime.agent import Agent, Command, Identity, handshake, wire
from tests.agent.machines import TIMEOUT, read_all, read_until, sh, shell

HELLO = handshake.Hello(session=7, resume=False, received=0, identity=Identity("intruder")).encode(bytes(16))
PING = wire.encode_frame(wire.Frame(1, 0, wire.Type.OPEN, wire.Op.PING, bytes(40)))


def vanish(agent):
    """Hang up without a farewell, as a killed node does."""
    agent._link._fail(GuestUnresponsive("the node was killed"))


async def test_no_byte_is_lost_or_repeated_when_connections_break(guest, agent):
    chance = random.Random(3)
    data = chance.randbytes(12_000_000)
    process = await agent.spawn(Command(["cat"], stdin=True))
    writing = asyncio.create_task(process.write(data))
    writing.add_done_callback(lambda _: process.close_stdin())
    connections, echoed, next_break = len(guest.connections), bytearray(), 0
    async for output in process:
        echoed += output.data
        if len(echoed) > next_break:
            next_break += chance.randrange(800_000)
            if chance.random() < 0.5:
                await agent.reconnect()
            else:
                with contextlib.suppress(OSError):
                    guest.connections[-1].shutdown(socket.SHUT_RDWR)
    assert (echoed == data) is True
    assert len(guest.connections) - connections > 15


@pytest.mark.parametrize("kept", [1, 7, 16, 17, len(PING) - 4, len(PING) - 1])
@pytest.mark.parametrize("cut", [PING, HELLO], ids=["frame", "hello"])
async def test_a_new_session_starts_behind_half_a_message(guest, agent, cut, kept, monkeypatch):
    monkeypatch.setattr(handshake, "_FIRST_PATIENCE", TIMEOUT)  # The first try must do.
    await agent.ping()
    guest.connections[-1].send(cut[:kept])
    await asyncio.sleep(0.02)
    vanish(agent)
    assert await sh(await guest.connect(), "hostname") == "box"


async def test_data_that_looks_like_a_hello_is_data(agent):
    data = HELLO * 5000
    assert (await agent.run(Command(["cat"]), data)).stdout == data


async def test_clones_of_a_busy_guest_answer_and_differ(guest, agent, restore, tmp_path):
    counter = await agent.spawn(shell("n=0; while read _; do echo $((n += 1)); done", stdin=True))
    await counter.write(b"\n\n")
    await read_until(counter, b"2\n")
    data = random.Random(4).randbytes(8_000_000)
    busy = await agent.spawn(Command(["cat"], stdin=True))
    writing = asyncio.create_task(busy.write(data))
    writing.add_done_callback(lambda _: busy.close_stdin())
    first = (await anext(busy)).data
    rest = asyncio.create_task(read_all(busy))
    snapshot = await guest.snapshot(tmp_path / "snapshot")
    assert (first + await rest == data) is True
    counter.close_stdin()

    randoms = set()
    for name in ("one", "two"):
        cloned = await (await restore(snapshot)).connect(name)
        randoms.add((await cloned.run(Command(["head", "-c16", "/dev/urandom"]))).stdout)
        assert await sh(cloned, "hostname") == name
        assert {counter.pid, busy.pid} <= dict(await cloned.processes()).keys()
        again = await cloned.attach(counter.pid)
        await again.write(b"\n")
        assert (await anext(again)).data == b"3\n"
    assert len(randoms) == 2


async def test_a_session_that_was_replaced_cannot_resume(guest, agent):
    agent.close()
    turn = asyncio.Lock()

    async def dial():
        async with turn:
            return await guest.dial()

    older = await Agent.connect(dial, timeout=TIMEOUT)
    async with turn:
        resuming = asyncio.create_task(older.reconnect())
        vanish(await guest.connect())
    with pytest.raises(GuestUnresponsive, match="no longer knows"):
        await resuming
    assert older.closed


async def test_closing_ends_what_is_pending(agent):
    process = await agent.spawn(Command(["sleep", "3"]))
    waiting = asyncio.create_task(process.wait())
    await asyncio.sleep(0)
    agent.close()
    for pending in (waiting, anext(process), agent.ping(), agent.reconnect()):
        with pytest.raises(GuestUnresponsive):
            await pending


async def test_a_dead_machine_ends_the_session(clone):
    agent = await clone.connect()
    process = await agent.spawn(Command(["sleep", "99"]))
    await clone.machine.kill()
    with pytest.raises(GuestUnresponsive, match="QEMU has exited"):
        await process.wait()


@pytest.mark.long
async def test_output_is_dropped_once_the_host_has_stayed_away(clone):
    agent = await clone.connect()
    await agent.spawn(shell("seq 200000; date +%s > /finished"))
    vanish(agent)
    await asyncio.sleep(75)
    assert int(await sh(await clone.connect(), "echo $(($(date +%s) - $(cat /finished)))")) > 2
