"""A cluster of the release is upgraded node by node, on a real etcd and a real S3 server."""

import shutil

import pytest

from aenv_cli import __version__
from aenv_cli.errors import Incompatible
from aenv_cli.runtime.boot import find_kernel, prepare_boot_image
from aenv_cli.runtime.network import kernel
from aenv_cli.runtime.templates.builtin import BUILTINS
from tests.cluster.harness import patiently, three_nodes
from tests.support.node import AENV
from tests.support.sdks import eventually
from tests.upgrade.release import VERSION, Installation
from tests.upgrade.test_host import COUNTER, count

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


@pytest.fixture
def cluster(tmp_path):
    if not (shutil.which("etcd") and kernel.can_create_namespace() and kernel.find_tool("nft")):
        pytest.skip("needs etcd, and root and nftables to build a closed network")
    release = Installation(tmp_path / "release")
    prepare_boot_image(find_kernel(), "serial")  # No package can be downloaded inside.
    BUILTINS["tiny"]()
    with three_nodes(tmp_path, release.aenv) as cluster:
        yield cluster
        cluster.clear()
        assert not cluster.tracebacks()


def gather_on(cluster, host) -> None:
    """Move every sandbox to one node, where new ones then start too."""
    patiently(host.remote.nodes.uncordon)
    for other in cluster.others(host):
        assert not patiently(other.remote.nodes.drain).failures


def versions(cluster) -> list[str]:
    return [host.remote.status()["version"] for host in cluster.hosts]


def test_nodes_of_both_versions_work_together(cluster):
    first, second, third = cluster.hosts
    counts = {}

    def start(host, template):
        sandbox = patiently(lambda: host.remote.start(template, timeout=3000))
        sandbox.exec(COUNTER)
        counts[sandbox.id] = 0
        return sandbox

    def check(owner):
        for sandbox_id in counts:
            assert cluster.owner(sandbox_id) is owner
            for host in cluster.hosts:
                counts[sandbox_id] += 1
                assert count(host.remote.sandbox(sandbox_id)) == counts[sandbox_id]

    gather_on(cluster, first)
    old_template = patiently(lambda: first.remote.pull("tiny"))
    start(first, "tiny")
    paused = start(first, "tiny")
    paused.pause(sync=True)
    del counts[paused.id]

    # The procedure of docs/upgrading.md.
    second.remote.nodes.uncordon()
    first.use(AENV)
    first.aenv("node", "drain", "--until-restart")
    first.stop()
    cluster.heal()
    assert versions(cluster) == [__version__, VERSION, VERSION]
    check(second)
    with pytest.raises(Incompatible, match="knows no volumes"):
        first.remote.volumes.create("work", size_mb=16)

    # The release's agent moves to a new node. Then both agents, and a new node's fork, move to an old one.
    gather_on(cluster, first)
    assert first.remote.pull("tiny").id != old_template.id
    (child,) = start(second, "tiny").fork()
    counts[child.id] = 0
    check(first)
    assert "aenv node drain" in first.aenv("daemon", "restart", check=False).stderr
    gather_on(cluster, third)
    start(third, "tiny")
    check(third)
    first.aenv("daemon", "restart")

    # A node that is killed leaves the release's VMMs, storage process and watchdog to its successor.
    # The others are stopped meanwhile, so that none takes its sandboxes over.
    first.stop()
    second.stop()
    third.kill_node()
    eventually(lambda: set(third.machines().values()) == {"stopped"})
    second.use(AENV)
    third.use(AENV)
    third.start()
    eventually(third.is_ready, 180)
    cluster.heal()
    assert versions(cluster) == [__version__] * 3
    check(third)

    gather_on(cluster, second)
    patiently(paused.resume)
    counts[paused.id] = 0
    check(second)
