"""The cluster's logic on three real nodes, with more sandboxes than real guests are quick enough for."""

import random
import shutil
from collections import Counter

import httpx
import pytest

from aenv_cli.errors import Conflict
from tests.cluster.harness import patiently, three_nodes
from tests.stand_in.test_life_cycle import notes, write
from tests.support.guests import eventually
from tests.support.netns import needs_namespaces
from tests.support.node import SMALL, STAND_IN
from tests.support.seeds import seed_home

pytestmark = [needs_namespaces, pytest.mark.skipif(not shutil.which("etcd"), reason="etcd is not installed")]

DATA = random.Random(0).randbytes(2 << 20)


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AENV_VMM", STAND_IN["AENV_VMM"])
        seed_home(folder / "node1", "tiny", SMALL)
        with three_nodes(folder) as cluster:
            patiently(lambda: cluster.hosts[0].remote.pull("tiny"))
            yield cluster


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.heal()
    running_cluster.clear()
    assert not running_cluster.tracebacks()


def start(host, count: int) -> list:
    started = [patiently(lambda: host.remote.start("tiny", timeout=0)) for _ in range(count)]
    for sandbox in started:
        write(sandbox, sandbox.id)
    return started


def filled_on(cluster, host):
    """Start a sandbox there, with `DATA` in its memory and the reverse on its disk."""
    eventually(lambda: not any(one.metric("aenv_peers_resting") for one in cluster.hosts))
    cluster.open_only(host)
    sandbox = patiently(lambda: host.remote.start("tiny", timeout=0))
    sandbox.exec("cat >/dev/shm/data", input=DATA, check=True)
    sandbox.exec("cat >/data; sync", input=DATA[::-1], check=True)
    return sandbox


def has_data(sandbox) -> bool:
    return sandbox.exec("cat /dev/shm/data /data", check=True).stdout == DATA + DATA[::-1]


@pytest.mark.parametrize("state", ["running", pytest.param("paused", marks=pytest.mark.long)])
def test_a_drain_hands_the_data_over_and_the_store_has_it_too(cluster, state):
    source, target, heir = cluster.hosts
    sandbox = filled_on(cluster, source)
    if state == "paused":
        sandbox.pause()
    from_store, from_peers = target.block_bytes("from_store"), target.block_bytes("from_peers")

    cluster.open_only(target)

    assert cluster.owner(sandbox.id) is target
    copied = target.block_bytes("from_peers")
    assert copied - from_peers > 1.8 * len(DATA)
    assert has_data(sandbox)
    assert target.block_bytes("from_peers") - copied < 0.2 * len(DATA)
    assert target.block_bytes("from_store") - from_store < 0.2 * len(DATA)
    if state == "paused":  # No node that had its data is left.
        heir.remote.nodes.uncordon()
        source.kill_host()
        target.kill_host()
        assert patiently(lambda: has_data(heir.remote.sandbox(sandbox.id)))


def test_a_large_forks_children_read_from_their_parents_node(cluster):
    parent_node, *others = cluster.hosts
    parent = filled_on(cluster, parent_node)
    cluster.open_only(*cluster.hosts)
    from_store = sum(one.block_bytes("from_store") for one in others)

    children = parent.fork(9)

    assert {cluster.owner(one.id) for one in children} == set(cluster.hosts)
    assert all(map(has_data, children))
    assert sum(one.block_bytes("from_store") for one in others) - from_store < 0.2 * len(DATA)


def test_only_a_member_may_ask_for_blocks(cluster):
    request = {"verb": "announce", "node": "stranger", "held": []}
    for host in cluster.hosts:
        for path in ("/cluster/v1/swarm", "/cluster/v1/copy"):
            assert httpx.post(host.url + path, json=request, trust_env=False).status_code == 401
            assert host.api.post(path, json=request).status_code == 404
            assert host.api.post(path, json=request, headers={"x-aenv-peer": "0" * 64}).status_code == 503


def test_draining_node_after_node_loses_nothing(cluster):
    *drained, last = cluster.hosts
    sandboxes = start(last, 9)
    for sandbox in sandboxes[::2]:
        sandbox.pause()
    states = [one.refresh().state for one in sandboxes]
    for host in drained:
        assert last.remote.nodes.drain(host.id).failures == []
        assert host.machines() == {}
    assert [one.refresh().state for one in sandboxes] == states
    assert [notes(one) for one in sandboxes] == [[one.id] * 2 for one in sandboxes]
    assert last.machines() == {one.id: "runs" for one in sandboxes}


def test_a_dead_hosts_sandboxes_go_back_to_what_was_durable_and_no_others_do(cluster):
    doomed, witness, _ = cluster.hosts
    sandboxes = start(witness, 9)
    lost = next(one for one in sandboxes if cluster.owner(one.id) is doomed)
    for sandbox in sandboxes:
        if sandbox is not lost:
            assert sandbox.pause(sync=True).raw["durable"]
            write(sandbox, "later")
    failed = [one for one in sandboxes if cluster.owner(one.id) is doomed and one is not lost]
    assert failed

    doomed.kill_host()

    eventually(lambda: patiently(lost.refresh).state == "crashed")
    with pytest.raises(Conflict, match="lost with node"):
        lost.exec("true")
    for sandbox in sandboxes:
        if sandbox is not lost:
            expected = sandbox.id if sandbox in failed else "later"
            assert patiently(lambda sandbox=sandbox: notes(sandbox)) == [expected] * 2
            assert ("recovery" in sandbox.refresh().raw) == (sandbox in failed)
    runs = Counter(one for host in cluster.others(doomed) for one in host.machines())
    assert runs == Counter(one.id for one in sandboxes if one is not lost)
