from tests.support.guests import count, fill, sh, start_counter
from tests.support.node import scratch_node


def test_each_snapshot_of_a_chain_keeps_its_own_state(client, sandbox):
    start_counter(sandbox)
    chain = []
    for step in (1, 2, 3):
        sh(sandbox, f"echo {step} >/step")
        assert count(sandbox) == step
        chain.append(sandbox.snapshot())
    assert [snapshot.parent_id for snapshot in chain[1:]] == [snapshot.id for snapshot in chain[:-1]]
    client.remove_snapshot(chain[1])
    for step in (3, 1):
        with client.start(chain[step - 1]) as restored:
            assert (sh(restored, "cat /step"), count(restored)) == (str(step), step + 1)


def test_rollback_restores_files_and_processes_in_place(sandbox):
    start_counter(sandbox)
    sh(sandbox, "echo kept >/f")
    snapshot = sandbox.snapshot()
    assert [count(sandbox), count(sandbox)] == [1, 2]
    sh(sandbox, "rm /f /run/ask; sync")
    assert sandbox.rollback(snapshot).id == sandbox.id
    assert (sh(sandbox, "cat /f"), count(sandbox)) == ("kept", 1)


def test_snapshot_disk_is_whole_without_its_memory(client, sandbox):
    sh(sandbox, "echo never flushed by the guest >/f; touch /dev/shm/memory-only")
    with client.start(sandbox.snapshot(), cold=True) as booted:
        assert sh(booted, "cat /f; ls /dev/shm/memory-only 2>/dev/null; true") == "never flushed by the guest"


def test_second_snapshot_is_small_and_moves_to_another_home(client, sandbox, tmp_path):
    start_counter(sandbox)
    fill(sandbox, "/data", 50)
    digest = sh(sandbox, "tail -c 1048576 /data | md5sum")
    first = sandbox.snapshot()
    assert count(sandbox) == 1
    second = sandbox.snapshot()
    assert first.size > 50 << 20
    assert second.size < first.size / 5

    whole = client.push(first, f"file://{tmp_path}/store/first")
    delta = client.push(second, f"file://{tmp_path}/store/second")
    assert delta.layers_skipped == whole.layers_uploaded
    assert 1 <= delta.layers_uploaded <= 2
    assert delta.bytes_uploaded < second.size

    with scratch_node(tmp_path / "other") as other:
        other.client.pull(f"file://{tmp_path}/store/second")
        moved = other.client.start("second")
        assert count(moved) == 2
        assert sh(moved, "echo 3 >/proc/sys/vm/drop_caches; tail -c 1048576 /data | md5sum") == digest
