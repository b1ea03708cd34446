"""The suites of `aenv bench`."""

import json

import pytest

from aenv_cli.bench import SUITES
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


@pytest.mark.long
# The suites that give guests a network run in a closed one, beside their subjects' other tests.
@pytest.mark.parametrize("suite", [name for name in SUITES if name not in ("egress", "networks")])
def test_a_quick_run_gives_figures(tmp_path, suite):
    with scratch_node(tmp_path) as node:
        rows = json.loads(node.out("bench", suite, "--quick", "--output", "json"))["rows"]
    assert rows
    assert all(row["figure"] > 0 for row in rows if row["unit"] == "ms" or row["baseline"])
