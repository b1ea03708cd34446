"""Sandboxes that move, and nodes that die, hang or are cut off."""

import signal
from datetime import timedelta

import pytest

from aenv_cli.errors import Busy, Conflict
from aenv_cli.runtime.records import now
from tests.cluster.harness import LEASE_SECONDS, assert_counts_on, count_of, patiently, start_counting
from tests.support.sdks import eventually


def start_on(cluster, host, count: int) -> list[str]:
    for other in cluster.others(host):
        other.remote.nodes.drain()
    started = [patiently(lambda: host.remote.start("tiny", timeout=3000)) for _ in range(count)]
    for other in cluster.others(host):
        other.remote.nodes.uncordon()
    for sandbox in started:
        start_counting(sandbox)
    return [sandbox.id for sandbox in started]


def test_a_dead_nodes_sandboxes_come_back_or_are_reported_lost(cluster):
    doomed, witness = cluster.hosts[:2]
    paused, saved, unsaved = map(witness.remote.sandbox, start_on(cluster, doomed, 3))
    counts = count_of(paused), count_of(saved)
    assert witness.api.post(f"/sandboxes/{paused.id}/pause").status_code == 204
    eventually(lambda: witness.api.get(f"/sandboxes/{paused.id}").json()["durable"])
    assert saved.pause(sync=True).raw["durable"]
    saved.resume()
    saved.exec(["sh", "-c", "echo later >/note; sync"])

    doomed.kill_node()
    eventually(lambda: set(doomed.machines().values()) == {"stopped"})

    assert "recovery" not in patiently(paused.resume).raw
    assert_counts_on(paused, counts[0])
    assert_counts_on(saved, counts[1])
    assert f"node {doomed.id} failed" in saved.refresh().raw["recovery"]
    assert not saved.exec(["cat", "/note"]).ok
    assert "lost with node" in patiently(unsaved.refresh).crash_reason
    with pytest.raises(Conflict, match="lost with node"):
        unsaved.exec(["true"])
    assert {row["id"]: row["status"] for row in witness.remote.nodes.list()}[doomed.id] == "down"
    assert "aenv serve --etcd" in doomed.aenv("ls", check=False).stderr

    cluster.heal()
    eventually(lambda: patiently(unsaved.refresh).state == "running")
    assert_counts_on(unsaved, 1)
    assert doomed.machines() == {unsaved.id: "runs"}
    (kept,) = eventually(lambda: witness.remote.snapshots("snapshot"))
    assert kept.names[0].startswith(f"fenced-{saved.id}")
    assert witness.remote.start(kept, cold=True).exec(["cat", "/note"]).text == "later\n"


@pytest.mark.long
def test_a_host_that_is_back_before_the_failover_keeps_its_crashed_sandboxes(cluster):
    rebooted, witness = cluster.hosts[:2]
    (sandbox,) = map(witness.remote.sandbox, start_on(cluster, rebooted, 1))
    count = count_of(sandbox)
    assert sandbox.pause(sync=True).raw["durable"]
    sandbox.resume()
    sandbox.exec(["sh", "-c", "echo later >/note; sync"])

    for other in cluster.others(rebooted):  # So none takes over, however long the start takes.
        other.process.send_signal(signal.SIGSTOP)
    rebooted.kill_host()
    rebooted.heal()
    eventually(rebooted.is_ready, 180)
    cluster.heal()

    assert patiently(sandbox.refresh).state == "crashed"
    newer_disk = patiently(lambda: witness.remote.start(sandbox.id, cold=True))
    assert newer_disk.exec(["cat", "/note"]).text == "later\n"
    sandbox.resume()
    assert_counts_on(sandbox, count)
    assert cluster.owner(sandbox.id) is rebooted


def test_a_drain_loses_nothing(cluster):
    drained, witness = cluster.hosts[:2]
    running, paused = map(witness.remote.sandbox, start_on(cluster, drained, 2))
    for sandbox in (running, paused):
        sandbox.exec(["sh", "-c", "hostname >/unsynced"])
    counts, before = (count_of(running), count_of(paused)), running.refresh()
    paused.pause()

    assert witness.remote.nodes.drain(drained.id) == (drained.id, 2, [])

    assert drained.remote.status()["sandboxes"] == {"running": 0, "paused": 0, "crashed": 0, "stopped": 0}
    assert cluster.owner(running.id).machines() == {running.id: "runs"}
    after = running.refresh()
    assert (after.end_at, after.raw["startedAt"]) == (before.end_at, before.raw["startedAt"])
    assert paused.refresh().state == "paused"
    for sandbox, count in zip((running, paused), counts, strict=True):
        assert_counts_on(drained.remote.sandbox(sandbox.id), count)
        assert sandbox.exec(["cat", "/unsynced"]).text == f"{sandbox.id[:12]}\n"
        assert "recovery" not in sandbox.refresh().raw


def test_a_failed_drain_leaves_the_sandbox_running(cluster):
    last = cluster.hosts[0]
    sandbox = last.remote.sandbox(*start_on(cluster, last, 1))
    for other in cluster.others(last):
        other.remote.nodes.drain()
    (failure,) = last.remote.nodes.drain().failures
    assert f"sandbox {sandbox.id} stays" in failure.message
    assert last.machines() == {sandbox.id: "runs"}

    sandbox.pause()
    cluster.hosts[1].remote.nodes.uncordon()
    assert sandbox.resume().raw["nodeID"] == cluster.hosts[1].id
    assert_counts_on(sandbox, 1)


def test_an_etcd_outage_kills_no_sandbox(cluster):
    host = cluster.hosts[0]
    sandbox = host.remote.sandbox(*start_on(cluster, host, 1))
    sandbox.pause(sync=True)
    sandbox.resume()
    count, vmm = count_of(sandbox), host.machine_pid(sandbox.id)

    sandbox.set_timeout(LEASE_SECONDS + 1)
    cluster.etcd.kill()
    eventually(lambda: host.machines() == {sandbox.id: "stopped"})
    with pytest.raises(Busy, match="etcd"):
        sandbox.exec(["true"])
    assert (host.api.get("/health").status_code, host.api.get("/ready").status_code) == (204, 503)
    eventually(lambda: now() > sandbox.info.end_at + timedelta(seconds=1))
    cluster.services.call(cluster.etcd.start)

    assert patiently(lambda: sandbox.set_timeout(0)).state == "running"
    assert_counts_on(sandbox, count)
    assert host.machine_pid(sandbox.id) == vmm
    assert "recovery" not in sandbox.refresh().raw


@pytest.mark.long
@pytest.mark.parametrize("fault", ["partition", "hang"])
def test_a_node_stops_before_another_takes_over(cluster, fault):
    lonely, witness = cluster.hosts[:2]
    lonely.stop()
    lonely.start(AENV_CHECKPOINT_SECONDS="2")
    cluster.heal()
    sandbox = witness.remote.sandbox(*start_on(cluster, lonely, 1))
    count = count_of(sandbox)
    eventually(lambda: count_of(sandbox) > count + 4 * LEASE_SECONDS)

    lonely.cut_off() if fault == "partition" else lonely.process.send_signal(signal.SIGSTOP)
    eventually(lambda: any(host.machines() for host in cluster.others(lonely)), 120)
    assert lonely.machines() == {sandbox.id: "stopped"}
    assert_counts_on(sandbox, count)

    cluster.heal()
    assert lonely.machines() == {}
    assert_counts_on(lonely.remote.sandbox(sandbox.id), count)
    lonely.stop()


@pytest.mark.long
def test_a_stopped_nodes_sandboxes_resume_elsewhere(cluster):
    leaving, witness = cluster.hosts[:2]
    sandbox = witness.remote.sandbox(*start_on(cluster, leaving, 1))
    count = count_of(sandbox)
    leaving.stop()
    assert "recovery" not in patiently(sandbox.resume).raw
    assert_counts_on(sandbox, count)

    witness.remote.nodes.remove(leaving.id)
    assert len(witness.remote.nodes.list()) == 2
    with pytest.raises(Conflict, match="is alive"):
        witness.remote.nodes.remove(witness.id)
