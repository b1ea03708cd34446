"""Three real nodes, and a project that asks each of them."""

import shutil
from contextlib import ExitStack, contextmanager

import pytest

from tests.cluster.harness import CLIENTS, patiently, three_nodes
from tests.projects.teams import EmptyRegistry, holding
from tests.support.node import SMALL
from tests.support.seeds import seed_home
from tests.support.servers import http_server

needs_etcd = pytest.mark.skipif(not shutil.which("etcd"), reason="etcd is not installed")


@contextmanager
def cluster_that_shares_tiny(folder, vmm: dict[str, str]):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (vmm | {"AENV_REGISTRY_MIRROR": f"http://{CLIENTS}:5000"}).items():
            patch.setenv(name, value)
        seed_home(folder / "node1", "tiny", SMALL)
        with three_nodes(folder) as cluster, http_server(EmptyRegistry, (CLIENTS, 5000)):
            patiently(lambda: cluster.hosts[0].remote.pull("tiny"))
            cluster.hosts[0].remote.projects.share("tiny")
            yield cluster
            cluster.heal()
            cluster.clear()
            assert not cluster.tracebacks()


def team_at_each_node(cluster, stack: ExitStack, folder, name: str) -> list:
    key = cluster.hosts[0].remote.keys.create("first", project=name).key
    return [stack.enter_context(holding(key, host.url, folder, name)) for host in cluster.hosts]
