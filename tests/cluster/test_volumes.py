"""Block volumes in a cluster: one writer among all nodes, and content that outlives any of them."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from aenv_cli.client import Sandbox
from aenv_cli.cluster.scheduling.forks import SMALL_FORK
from aenv_cli.errors import Conflict
from aenv_cli.registry.access import Access
from aenv_cli.registry.stores import collect_store
from tests.cluster.harness import STORE, patiently
from tests.support.guests import sh
from tests.support.sdks import eventually

pytestmark = pytest.mark.long


@pytest.fixture
def work(cluster):
    client = cluster.hosts[2].remote
    yield client.volumes.create("work", size_mb=64)
    cluster.heal()
    cluster.clear()
    client.volumes.prune(every=True)
    assert client.volumes.list() == []
    assert roots(cluster) == []


def roots(cluster) -> list[str]:
    return [key for key in cluster.s3.sizes() if "/volume-" in key]


def start(host, mount: str = "/v=work") -> Sandbox:
    return patiently(lambda: host.remote.start("tiny", volumes=[mount], timeout=0))


def start_on(cluster, host, mount: str = "/v=work") -> Sandbox:
    """Its calls go through the last node, which no test kills."""
    cluster.open_only(host)
    sandbox = start(host, mount)
    cluster.open_only(*cluster.hosts)
    return cluster.hosts[2].remote.sandbox(sandbox.id)


def test_one_writer_among_all_nodes_and_through_a_drain(cluster, work):
    def try_to_write(host):
        try:
            return start(host)
        except Conflict as error:
            return error

    with ThreadPoolExecutor(3) as pool:
        (writer,) = [one for one in pool.map(try_to_write, cluster.hosts) if isinstance(one, Sandbox)]
    sh(writer, "echo one >/v/a")
    first = cluster.owner(writer.id)
    second, third = cluster.others(first)
    second.remote.volumes.create("copy", from_volume="work")
    sh(writer, "echo two >>/v/a")

    cluster.open_only(second)
    assert cluster.owner(writer.id) is second
    with pytest.raises(Conflict, match=f"sandbox {writer.id} writes to it"):
        start(third, "/v=work:ro")
    with pytest.raises(Conflict, match=f"sandbox {writer.id} mounts it"):
        third.remote.volumes.remove("work")
    sh(writer, "echo three >>/v/a")
    (child,) = writer.fork()
    sh(child, "echo child >/v/a")
    for sandbox in (writer, child):
        sandbox.remove()

    cluster.open_only(third)
    for name, lines in (("work", "one two three"), ("copy", "one"), (child.info.volumes["/v"], "child")):
        with start(first, f"/v={name}:ro") as reader:
            assert sh(reader, "cat /v/a").split() == lines.split()
    assert len(roots(cluster)) == 3


def test_a_large_fork_gives_its_children_copies_on_other_nodes(cluster, work):
    parent = start(cluster.hosts[0])
    sh(parent, "echo parent >/v/a")
    children = parent.fork(SMALL_FORK + 1)
    assert len({child.info.volumes["/v"] for child in children}) == len(children)
    far = next(child for child in children if child.info.raw["nodeID"] != parent.info.raw["nodeID"])
    assert sh(far, "cat /v/a; echo far >/v/a") == sh(parent, "cat /v/a") == "parent"
    far.remove()
    with start(cluster.hosts[0], f"/v={far.info.volumes['/v']}") as reader:
        assert sh(reader, "cat /v/a") == "far"


def test_a_dead_nodes_writer_goes_on_elsewhere_and_its_old_self_changes_nothing(cluster, work):
    doomed, _, witness = cluster.hosts
    writer = start_on(cluster, doomed)
    sh(writer, "echo durable >/v/a")
    writer.pause(sync=True)
    sh(writer, "echo later >/v/a; sync")

    doomed.kill_node()
    eventually(lambda: "recovery" in patiently(writer.refresh).raw)
    with pytest.raises(Conflict, match=f"sandbox {writer.id} writes to it"):
        start(witness)
    assert patiently(lambda: sh(writer, "cat /v/a; echo again >>/v/a")) == "durable"
    writer.remove()

    cluster.heal()
    (fenced,) = eventually(lambda: witness.remote.snapshots("snapshot"))
    with start(witness) as successor:
        assert sh(successor, "cat /v/a").split() == ["durable", "again"]
    with witness.remote.start(fenced, cold=True) as rescued:
        assert sh(rescued, "cat /v/a") == "later"


def test_a_lost_writer_keeps_its_place_until_it_is_removed(cluster, work):
    doomed, _, witness = cluster.hosts
    with start_on(cluster, doomed) as first:
        sh(first, "echo saved >/v/a")
    lost = start_on(cluster, doomed)
    sh(lost, "echo unsaved >/v/a; sync")

    doomed.kill_node()
    eventually(lambda: "lost with node" in (patiently(lost.refresh).crash_reason or ""))
    with pytest.raises(Conflict, match=f"sandbox {lost.id} writes to it"):
        start(witness)
    lost.remove()
    successor = start(witness)
    assert sh(successor, "cat /v/a; echo successor >/v/a") == "saved"

    cluster.heal()
    eventually(lambda: not doomed.machines())
    successor.remove()
    with start_on(cluster, doomed) as last:
        assert sh(last, "cat /v/a") == "successor"


def test_the_stores_collection_spares_a_volume_that_no_node_has(cluster, work):
    host = cluster.hosts[0]
    with start_on(cluster, host) as writer:
        sh(writer, "echo kept >/v/a")
    for one in cluster.hosts:
        one.remote.collect()
    collect_store(STORE, Access(env=cluster.s3.env))
    with start_on(cluster, cluster.hosts[1]) as reader:
        assert sh(reader, "cat /v/a") == "kept"
