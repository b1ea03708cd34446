from contextlib import ExitStack

import pytest

from tests.network.harness import CGNAT, HOST, OTHER, PRIVATE, PRIVATE_TOO, WEB, Node
from tests.support.netns import closed_world


@pytest.fixture(scope="package")
def world():
    with closed_world() as world:
        servers = {"web": [WEB], "other": [OTHER], "private": [PRIVATE, PRIVATE_TOO, CGNAT]}
        world.hosts = {name: world.add_host(*addresses) for name, addresses in servers.items()}
        for name, host in world.hosts.items():
            world.serve_name(host, 80, name)
            world.serve_name(host, 81, name)
        world.dns.records.update(
            {
                "web.test": [f"A {WEB}"],
                "other.test": [f"A {OTHER}"],
                "private.test": [f"A {PRIVATE}"],
                "deep.www.web.test": ["CNAME other.test."],
            }
        )
        yield world


@pytest.fixture
def host(world):
    """A fresh machine for a node."""
    host = world.add_host(HOST)
    yield host
    host.ip("link del eth0")
    host.close()


@pytest.fixture
def start_node(world, host, tmp_path):
    with ExitStack() as stack:

        def start(home="home", **options):
            node = Node(world, host, tmp_path / home, **options)
            stack.callback(node.stop)
            return node

        yield start


@pytest.fixture
def node(start_node):
    return start_node()
