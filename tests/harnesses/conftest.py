from contextlib import ExitStack

import pytest

from tests.docker.images import layers
from tests.harnesses.terminal import Terminal
from tests.support.debian import TAG, debian_layout
from tests.support.docker import SMALL_CONTAINERS
from tests.support.netns import closed_world
from tests.support.node import scratch_node
from tests.support.oci import push_to, write_layout
from tests.support.servers import registry_server


@pytest.fixture
def host():
    """It has only loopback, so a harness can look nothing up, and nobody reaches the ports it publishes."""
    with closed_world() as world:
        yield world.add_namespace()


@pytest.fixture
def hub(host, tmp_path):
    """It stands for Docker Hub, and holds debian:12-slim."""
    with ExitStack() as stack:
        registry = host.call(stack.enter_context, registry_server(tmp_path / "registry"))
        host.call(push_to, registry, f"oci:{debian_layout()}:{TAG}", "library/debian:12-slim")
        yield registry


@pytest.fixture
def busybox(host, hub, tmp_path):
    """It puts that image into the hub, for a second service."""
    layout = write_layout(tmp_path / "busybox", layers(), {"Env": ["PATH=/bin"]})
    host.call(push_to, hub, layout, "library/busybox:latest")


@pytest.fixture
def network():
    """The node's kind of network. Services need `tap` to reach each other."""
    return "none"


@pytest.fixture
def terminal(host, hub, network, tmp_path):
    env = {**SMALL_CONTAINERS, "AENV_REGISTRY_MIRROR": f"http://{hub.host}", "AENV_NETWORK": network}
    with scratch_node(tmp_path / "home", env, template="tiny") as node:
        yield Terminal(node, tmp_path / "work", host.command())
