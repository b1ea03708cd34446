"""The suites of `aenv bench`."""

import json

import pytest

from aenv_cli.bench import SUITES, Row
from aenv_cli.bench.slowstore import BUCKET, slow_store
from aenv_cli.client import Client
from aenv_cli.client.access import lend
from aenv_cli.errors import NotFound
from aenv_cli.registry.access import Access
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.remote import Remotes
from aenv_cli.registry.stores import pull_snapshot, push_snapshot
from tests.registry.hosts import manifest_of, noise
from tests.support.layers import write_layer
from tests.support.node import scratch_node


def test_the_slow_store_serves_a_folder_as_a_bucket(tmp_path):
    ours, theirs = LayerStore(tmp_path / "ours"), LayerStore(tmp_path / "theirs")
    remotes, data = Remotes(tmp_path / "remotes"), noise(1 << 17)
    manifest = manifest_of(layer := write_layer(ours.root, 1 << 20, {0: data}).stem)
    with ours.lease() as lease:
        push_snapshot(
            manifest, f"file://{tmp_path}/store/s", lease, Access(local_paths=True), remotes=remotes
        )
    with slow_store(tmp_path / "store", latency=0, bytes_per_second=1e9) as link, theirs.lease() as lease:
        with Client("", home=tmp_path / "home") as client:
            access = Access(**lend(client.connection, BUCKET), local_paths=True)
        assert pull_snapshot(f"{BUCKET}/s", lease, access, remotes=remotes, eager=True) == manifest
        with pytest.raises(NotFound):
            pull_snapshot(f"{BUCKET}/absent", lease, access, remotes=remotes)
    assert data in theirs.path(layer).read_bytes()
    assert link.sent_bytes > len(data)


@pytest.mark.parametrize(
    ("ours", "theirs", "met", "winner", "target"),
    [
        ([23], [], True, None, "<= 35 met"),
        ([-319], [], None, None, "VOID: the host was not quiet"),
        ([23, 24, 25], [94, 95, 96], None, "aenv", "aenv wins"),
        ([23, 24, -5], [94, 95, 96], None, None, "VOID: the host was not quiet"),
        ([23, 24, 25], [-94, -95, -96], None, None, "VOID: the host was not quiet"),
    ],
)
def test_memory_that_others_freed_meets_no_target_and_wins_no_contest(ours, theirs, met, winner, target):
    goal = {"baseline": "gVisor", "is_contest": True} if theirs else {"at_most": 35}
    row = Row("Host memory", "MB", ours, baseline_samples=theirs, is_host_memory=True, **goal)
    shown = row.as_json()
    assert (shown["met"], shown["winner"], shown["void"]) == (met, winner, target.startswith("VOID"))
    assert row.as_cells()[-1] == target


@pytest.mark.long
# The suites that give guests a network run in a closed one, beside their subjects' other tests.
@pytest.mark.parametrize("suite", [name for name in SUITES if name not in ("egress", "networks")])
def test_a_quick_run_gives_figures(tmp_path, suite):
    with scratch_node(tmp_path) as node:
        rows = json.loads(node.out("bench", suite, "--quick", "--output", "json"))["rows"]
    assert rows
    assert not [row for row in rows if row["void"]], "other programs freed memory, so run this test alone"
    assert all(row["figure"] > 0 for row in rows if row["unit"] == "ms" or row["baseline"])
