import json
from pathlib import Path

import pytest

from tests.harnesses.terminal import Terminal
from tests.support.docker import SMALL_CONTAINERS
from tests.support.netns import closed_world
from tests.support.node import scratch_node

HOST, WEB = "198.51.100.1", "203.0.113.10"


@pytest.fixture(scope="package")
def place(tmp_path_factory):
    """A node whose guests have a network, in a closed world with one web server."""
    folder = tmp_path_factory.mktemp("compose")
    with closed_world() as world:
        world.serve_name(world.add_host(WEB), 80, "web")
        host = world.add_host(HOST)
        with scratch_node(
            folder / "home", SMALL_CONTAINERS | {"AENV_NETWORK": "tap"}, template="tiny"
        ) as node:
            terminal = Terminal(node, folder / "work", host.command())
            terminal.run("true")
            yield node, terminal.docker


@pytest.fixture
def node(place):
    return place[0]


@pytest.fixture
def docker(place):
    node, docker = place
    yield docker
    listings = (("ps", "-aq"), ("volume", "ls", "-q"), ("network", "ls", "-q", "--filter", "type=custom"))
    assert [docker.out(*words) for words in listings] == ["", "", ""]
    assert node.aenv("fsck").returncode == 0


class Project:
    def __init__(self, docker, folder: Path, name: str) -> None:
        self.docker, self.folder, self.name = docker, folder, name

    def __call__(self, *words, **options) -> str:
        return self.docker.out("compose", "-p", self.name, *words, cwd=self.folder, **options)

    def sh(self, service: str, script: str) -> str:
        return self("exec", "-T", service, "sh", "-ec", script)

    def fork(self, node, count: int) -> list["Project"]:
        networks = node.out("network", "fork", f"{self.name}_default", "-n", count).split()
        return [Project(self.docker, self.folder, name.removesuffix("_default")) for name in networks]


@pytest.fixture
def project(docker, tmp_path):
    def write(**document) -> Project:
        (tmp_path / "compose.yaml").write_text(json.dumps(document))
        return Project(docker, tmp_path, "shop")

    return write
