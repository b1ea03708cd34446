"""No use of the link crowds out another."""

import asyncio

import pytest

from aenv_cli.errors import Busy
from aenv_cli.runtime.agent import Agent, Command
from aenv_cli.runtime.agent.channel import Channel, Request
from aenv_cli.runtime.agent.link import _ROOM, MAX_CHANNELS
from aenv_cli.runtime.agent.wire import Op, Type
from tests.agent.test_wire import fake_guest


def on_a_silent_link(scenario):
    async def run():
        async with fake_guest() as dial:
            agent = await Agent.connect(dial, timeout=60)
            try:
                await scenario(agent, lambda op: Channel.open(agent._link, Request(op, b"", "test")))
            finally:
                agent.close()

    asyncio.run(run())


def test_ports_commands_and_the_nodes_calls_each_have_their_own_channels():
    async def scenario(agent, open_):
        ports = [await open_(Op.DIAL) for _ in range(MAX_CHANNELS)]
        with pytest.raises(Busy, match="1024 connections"):
            await agent.dial_port(80)
        for _ in range(MAX_CHANNELS):
            await open_(Op.SPAWN)
        with pytest.raises(Busy, match="1024 commands"):
            await agent.spawn(Command(argv=("true",)))
        await open_(Op.SYNC)
        ports[0].close()
        ports[0].close()
        await open_(Op.DIAL)
        with pytest.raises(Busy):
            await open_(Op.DIAL)

    on_a_silent_link(scenario)


def test_a_request_does_not_wait_behind_uploads_that_fill_the_link():
    async def scenario(agent, open_):
        agent._link.send(Type.DATA, 1, bytes(_ROOM))
        dialling, syncing = (asyncio.create_task(open_(op)) for op in (Op.DIAL, Op.SYNC))
        await asyncio.sleep(0)
        assert (dialling.done(), syncing.done()) == (False, True)
        dialling.cancel()

    on_a_silent_link(scenario)
