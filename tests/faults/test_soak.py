"""Rounds of start, exec, fork, pause, resume and remove, after which nothing may have grown."""

from typing import NamedTuple

import pytest

from aenv_cli.files import sync_path
from aenv_cli.runtime.maintenance.usage import bytes_on_disk
from tests.faults.rig import Rig, size_from
from tests.support.guests import eventually, sh


class Holdings(NamedTuple):
    node_descriptors: int
    storage_descriptors: int
    layer_bytes: int
    catalog_rows: int
    node_memory: int
    storage_memory: int


def live_through(rig: Rig, rounds: int) -> Holdings:
    for number in range(rounds):
        with rig.start() as parent:
            sh(parent, f"echo {number} >/note")
            with parent.fork() as (child,):
                child.pause()
                child.resume()
                assert child.files.read("/note") == b"%d\n" % number
    rig.assert_sound()
    (node,), (storage,) = rig.processes("node"), rig.processes("storage")
    eventually(lambda: not rig.holds_deleted_files())
    layers = list(rig.home.layers.glob("*.*"))
    # ext4 counts the block that lists a fragmented file's extents only once it has written the file out.
    for layer in layers:
        sync_path(layer)
    tables = [name for (name,) in rig.sql("SELECT name FROM sqlite_master WHERE type = 'table'")]
    return Holdings(
        node.num_fds(),
        storage.num_fds(),
        sum(map(bytes_on_disk, layers)),
        sum(len(rig.sql(f"SELECT * FROM {table}")) for table in tables),
        node.memory_info().rss,
        storage.memory_info().rss,
    )


def test_rounds_leave_no_descriptor_file_or_row(rig):
    assert live_through(rig, 1)[:4] == live_through(rig, 3)[:4]


@pytest.mark.long
@pytest.mark.timeout(0)
def test_memory_descriptors_and_disk_stay_flat(rig):
    rounds = size_from("TEST_ROUNDS", 5000)
    samples = []
    for _ in range(10):
        samples.append(live_through(rig, rounds // 10))
        print(samples[-1], flush=True)
    warm, last = samples[0], samples[-1]
    assert last[:4] == warm[:4]
    assert last.node_memory < warm.node_memory * 1.15
    assert last.storage_memory < warm.storage_memory * 1.15
