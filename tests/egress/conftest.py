import shutil
from contextlib import ExitStack

import pytest

from aenv_cli.runtime.network import kernel
from tests.egress.servers import NAMES, Socks, SocksServer, upstream
from tests.network.harness import OTHER, PRIVATE, WEB
from tests.support.netns import closed_world

SOCKS = "203.0.113.30"


@pytest.fixture(scope="package")
def running_world(tmp_path_factory):
    if not (kernel.can_create_namespace() and kernel.find_tool("nft") and shutil.which("node")):
        pytest.skip("needs Node, and root and nftables to build a closed network")
    folder = tmp_path_factory.mktemp("servers")
    with closed_world() as world, ExitStack() as stack:
        world.web_host = world.add_host(WEB, PRIVATE)
        world.web = stack.enter_context(upstream(world.web_host, folder / "web"))
        world.stranger = stack.enter_context(upstream(world.add_host(OTHER), folder / "stranger"))
        # Its threads are made by the one that serves, and so are on its host too.
        socks_host = world.add_host(SOCKS)
        world.socks = socks_host.call(world.serve, socks_host, SocksServer, (SOCKS, 1080), Socks)
        world.socks.leads_to = WEB
        yield world


@pytest.fixture
def world(running_world):
    world = running_world
    world.dns.records = {name: [f"A {OTHER if name == 'stranger.test' else WEB}"] for name in NAMES}
    world.web.take(), world.stranger.take(), world.socks.asked.clear()
    return world
