"""Block volumes in df, gc and fsck, over a long life, and among projects."""

import os
import random
import sqlite3
from contextlib import closing

import pytest

from aenv_cli.client import Client
from aenv_cli.errors import InvalidInput, NotFound, QuotaExceeded
from aenv_cli.runtime.snapshot.merging import DEPTH
from tests.support.guests import eventually
from tests.volumes.helpers import names, run, start

SIZE = 4 << 20


@pytest.fixture
def files(tmp_path, request):
    (folder := tmp_path / "files").mkdir()
    (folder / "data").write_bytes(random.Random(request.node.name).randbytes(SIZE))
    return folder


def usage(client) -> tuple[int, int]:
    rows = [row for row in client.disk_usage() if row["what"] == "block volumes"]
    return (rows[0]["count"], rows[0]["bytes"]) if rows else (0, 0)


def top_layer(node, name: str):
    query = """SELECT layer FROM volumes JOIN chains USING (snapshot) JOIN links ON links.id = top
        WHERE name = ?"""
    with closing(sqlite3.connect(node.home.catalog)) as catalog:
        return node.home.layers / f"{catalog.execute(query, (name,)).fetchone()[0]}.lsmt"


def test_df_counts_shared_data_once_and_gc_frees_it_after_the_last_copy(node, client, files):
    client.volumes.create("data", size_mb=32, from_folder=files)
    client.volumes.create("copy", from_volume="data")
    count, size = usage(client)
    assert count == 2 and SIZE < size < 1.5 * SIZE
    layer = top_layer(node, "data")
    client.volumes.remove("data")
    client.collect(cached_too=False)
    assert usage(client) == (1, size) and client.fsck(deep=True).problems == []
    client.volumes.remove("copy")
    client.collect()
    assert usage(client) == (0, 0) and not layer.exists()


def test_fsck_names_the_volumes_of_a_damaged_layer(node, client, files):
    client.volumes.create("data", size_mb=32, from_folder=files)
    client.volumes.create("copy", from_volume="data")
    client.volumes.create("whole", size_mb=32)
    os.truncate(top_layer(node, "data"), 4096)
    done = node.aenv("fsck", "--output", "table", check=False)
    assert (done.returncode, done.stdout.splitlines()[1:]) == (1, ["    volumes: copy, data"])
    client.volumes.prune(every=True)
    client.collect()
    assert client.fsck().problems == []


def test_a_project_sees_and_pays_for_only_its_own(node, client, files):
    theirs = client.volumes.create("work", size_mb=16)
    client.projects.set("team", quota={"disk_mb": 3})
    client.projects.share("tiny")
    with Client(node.served.url, api_key=client.keys.create("key", project="team").key) as team:
        assert names(team) == []
        for reference in (theirs.id, "work"):
            with pytest.raises(NotFound):
                team.volumes.remove(reference)
            with pytest.raises(NotFound):
                team.volumes.create("copy", from_volume=reference)
            with pytest.raises((NotFound, InvalidInput), match="no volume"):
                start(team, {"/v": reference})
        own = team.volumes.create("work", size_mb=32, from_folder=files)
        with pytest.raises(QuotaExceeded):
            team.volumes.create("more")
        assert client.volumes.get("work").id == theirs.id != own.id
        assert team.volumes.prune(every=True) == ["work"]
        eventually(lambda: client.projects.list()[0].used["disk_mb"] == 0, 30)
    assert names(client) == ["work"]


@pytest.mark.long
def test_a_long_line_of_writers_leaves_a_short_chain(node, client):
    client.volumes.create("work", size_mb=64)
    rounds = 2 * DEPTH
    for number in range(rounds):
        run(client, "work", f"echo {number} >>/v/log; dd if=/dev/urandom of=/v/data bs=1M count=2 2>&1")
    client.collect()
    assert usage(client)[1] < rounds * (2 << 20) / 2
    assert run(client, "work", "cat /v/log").split() == [str(number) for number in range(rounds)]
