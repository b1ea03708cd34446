"""Keys, quotas and what a project sees, on three real nodes."""

import base64
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from aenv_cli.client import ForkFailed
from aenv_cli.errors import AenvError, QuotaExceeded
from tests.cluster.harness import LEASE_SECONDS
from tests.projects.clusters import cluster_that_shares_tiny, needs_etcd, team_at_each_node
from tests.projects.test_quotas import fill_a_block_volume, fill_a_folder_volume, fill_disk
from tests.support.netns import needs_namespaces
from tests.support.node import STAND_IN

pytestmark = [needs_namespaces, needs_etcd]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_that_shares_tiny(tmp_path_factory.mktemp("cluster"), STAND_IN) as cluster:
        yield cluster


@pytest.fixture
def team(cluster, tmp_path):
    with ExitStack() as stack:
        yield lambda name: team_at_each_node(cluster, stack, tmp_path, name)


def test_quotas_hold_across_nodes(cluster, team):
    operator, doors = cluster.hosts[2].remote, team("limited")
    operator.projects.set("limited", quota={"sandboxes": 4})

    def start(number: int):
        return doors[number % 3].api.post("/v2/sandboxes", json={"templateID": "tiny", "timeout": 300})

    with ThreadPoolExecutor(9) as threads:  # The cluster's network is this thread's, and its children's.
        answers = list(threads.map(start, range(9)))
    assert sorted(one.status_code for one in answers) == [201] * 4 + [429] * 5
    first, *others = (doors[0].client.sandbox(info.id) for info in doors[1].client.sandboxes())
    assert len({cluster.owner(one.id) for one in (first, *others)}) > 1
    others[0].pause(), others[1].remove()
    with pytest.raises(ForkFailed, match="quota") as failure:
        first.fork(12, partial=True)
    assert len(failure.value.started) == 2
    with pytest.raises(QuotaExceeded):
        others[0].resume()

    # A sandbox that moves takes no second place.
    source = cluster.owner(first.id)
    assert not source.remote.nodes.drain().failures
    source.remote.nodes.uncordon()
    assert cluster.owner(first.id) is not source and first.refresh().state == "running"
    assert doors[2].client.projects.list()[0].used["sandboxes"] == 4

    # A template's boot gives its place back in time for the start that it is for.
    failure.value.started[0].remove()
    doors[1].client.start("tiny", memory_mb=128)


@pytest.mark.long
def test_disk_space_is_counted_once_on_every_node(cluster, team, tmp_path):
    doors = team("stores")
    saved, running = (doors[0].client.start("tiny") for _ in range(2))
    for sandbox in (saved, running):
        fill_disk(sandbox)
    saved.snapshot()
    saved.remove()
    fill_a_block_volume(doors[1], tmp_path / "files")
    fill_a_folder_volume(doors[2], tmp_path)
    used = [door.client.projects.list()[0].used["disk_mb"] for door in doors]
    assert all(12 <= one < 15 for one in used), used
    cluster.hosts[0].remote.projects.set("stores", quota={"disk_mb": 12})
    for door in doors:
        with pytest.raises(QuotaExceeded):
            door.client.start("tiny")


def test_a_removed_key_is_refused_by_every_node_within_a_lease(cluster, team):
    asked, _, missed = cluster.hosts
    doors, kept = team("leaves"), asked.remote.keys.create("kept", project="leaves").key
    sandbox = doors[0].client.start("tiny")
    envd = {"E2b-Sandbox-Id": sandbox.id, "E2b-Sandbox-Port": "49983"}
    requests = [("/v2/sandboxes", {}), ("/aenv/v1/sandboxes", {}), ("/docker/info", {}), ("/envs", envd)]

    def statuses(door) -> set[int]:
        return {door.api.get(path, headers=headers).status_code for path, headers in requests}

    assert all(statuses(door) == {200} for door in doors)
    stream = doors[1].client.events()
    # The word of the removal does not reach this node, so it must notice by itself.
    missed.cut_off(asked.namespace.address)
    asked.remote.keys.remove("leaves~first")
    deadline = time.monotonic() + LEASE_SECONDS
    assert doors[1].api.get("/v2/sandboxes").status_code == 401
    with pytest.raises(AenvError):
        list(stream)
    while (began := time.monotonic()) and doors[2].api.get("/teams").status_code != 401:
        assert began < deadline
        time.sleep(0.1)
    missed.heal()
    assert all(statuses(door) == {401} for door in doors)
    everything = {"key": "AA==", "range_end": "AA=="}
    stored = httpx.post(f"{cluster.etcd.url}/v3/kv/range", json=everything, trust_env=False).json()["kvs"]
    values = b"".join(base64.b64decode(one.get("value", "")) for one in stored)
    assert b"leaves" in values and kept.encode()[4:] not in values


@pytest.mark.long
def test_a_node_that_has_lost_etcd_takes_no_key_for_longer_than_a_lease(cluster, team):
    door, host = team("partition")[2], cluster.hosts[2]
    assert door.api.get("/aenv/v1/node").status_code == 200
    host.cut_off()
    cluster.hosts[0].remote.keys.remove("partition~first")
    time.sleep(LEASE_SECONDS)
    assert door.api.get("/aenv/v1/node").status_code >= 500
    cluster.heal()
    assert door.api.get("/aenv/v1/node").status_code == 401
