"""What a node finds after a death, and what it does when it runs short of descriptors."""

import os
import re
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from aenv_cli.errors import AenvError, Conflict, NoSpace
from aenv_cli.overlaybd.source import file_errors
from aenv_cli.runtime.storage import full
from tests.faults.rig import PATIENCE, disk_stamp, stamp, stamp_of
from tests.support.guests import count, eventually, start_counter


def crashed(sandbox):
    eventually(lambda: sandbox.refresh().state == "crashed")
    return sandbox.info.crash_reason


def test_node_that_comes_back_with_another_vmm_keeps_what_runs(rig, monkeypatch):
    sandbox = rig.start()
    start_counter(sandbox)
    assert count(sandbox) == 1
    in_use = rig.machine_of(sandbox)["platform"]["vmm"]
    rig.kill("node")
    with monkeypatch.context() as patch:
        patch.setenv("AENV_VMM", "firecracker" if in_use == "qemu" else "qemu")
        assert count(sandbox) == 2


def test_layer_that_only_an_inherited_machine_needs_waits_for_its_adoption(rig, monkeypatch):
    sandbox = rig.start()
    stamp(sandbox, 1)
    # A snapshot of the disk alone seals a layer that the sandbox's own last snapshot lacks.
    sandbox.snapshot("disk")
    rig.kill("node")
    rig.sql(
        "UPDATE sandboxes SET snapshot = ?1, record = json_set(record, '$.snapshot_id', ?1)",
        sandbox.info.raw["templateID"],
    )
    with monkeypatch.context() as patch:
        patch.setenv("AENV_ACCELERATOR", "emulation")
        patch.setenv("AENV_NETWORK", "tap")
        patch.setenv("AENV_SUBNET", "no subnet")
        rig.client.remove_snapshot("disk")
    assert "cannot take over" in rig.node.log()
    eventually(lambda: len(rig.sql("SELECT id FROM snapshots")) == 1)
    time.sleep(0.5)
    rig.kill("node")
    sandbox.pause()
    rig.assert_sound()
    assert stamp_of(sandbox) == 1


def test_layer_that_is_being_sealed_outlives_the_collection_after_a_takeover(rig):
    sandbox, sealed = rig.start(), threading.Event()
    stamp(sandbox, 1)
    rig.kill("node")

    def let_it_collect():
        sealed.set()
        time.sleep(1.5)  # The round that was held may be from before the takeover, so wait for the next too.

    with rig.at("before-sync-catalog", lambda: sealed.wait(PATIENCE)), rig.at("after-seal", let_it_collect):
        sandbox.pause()
    rig.assert_sound()
    assert stamp_of(sandbox) == 1


@pytest.mark.parametrize(
    "victims", [("node", "storage"), pytest.param(("node", "vmm"), marks=pytest.mark.long)], ids="+".join
)
def test_disk_is_salvaged_when_nobody_saw_the_death(rig, victims):
    sandbox = rig.start()
    stamp(sandbox, 1)
    sandbox.snapshot()
    stamp(sandbox, 2)
    rig.kill(*victims)
    assert crashed(sandbox)
    with pytest.raises(Conflict, match="has crashed"):
        sandbox.pause()
    with rig.start(sandbox.id, cold=True) as salvaged:
        assert (disk_stamp(salvaged), bool(salvaged.info.warnings)) == (2, True)
    sandbox.resume()
    assert stamp_of(sandbox) == 1
    # The disk of a crash that is over would otherwise be offered after a later one that leaves none.
    assert rig.sql("SELECT salvage FROM sandboxes") == [(None,)]


@pytest.fixture
def no_standbys(rig):
    """A new node makes none before its second start, so the next VMM after the first is that start's own."""
    rig.node.aenv("daemon", "stop")


@pytest.mark.usefixtures("no_standbys")
def test_emulated_guest_that_panics_as_it_is_restored_gets_another_try(rig):
    def panic() -> None:
        (folder,) = rig.home.run.glob("machines/*")
        (folder / "console.log").write_text("Kernel panic - not syncing: Fatal exception\n")
        rig.kill("vmm")

    with rig.start() as first:
        if rig.machine_of(first)["platform"]["accelerator"] != "emulation":
            pytest.skip("only a restore under emulation is repeated")
    with rig.at("after-spawn", panic):
        assert rig.start().exec("true").ok
    assert "Fatal exception" in rig.node.log()


@pytest.mark.usefixtures("no_standbys")
def test_stop_during_a_start_leaves_nothing_running(rig):
    rig.start().remove()
    (node,) = rig.processes("node")
    with ThreadPoolExecutor() as pool, rig.at("after-spawn", node.terminate):
        starting = pool.submit(rig.start)
    with suppress(AenvError):
        starting.result()
    eventually(lambda: not rig.node.processes())
    assert not rig.node.mounts()
    assert {info.state for info in rig.client.sandboxes()} <= {"paused"}


@pytest.mark.parametrize("victim", ["node", pytest.param("storage", marks=pytest.mark.long)])
def test_too_many_open_files_is_an_error_and_no_more(rig, victim):
    sandbox = rig.start()
    number = stamp(sandbox, 1)
    sandbox.snapshot(sync=True)
    (process,) = rig.processes(victim)
    usual, failures = process.rlimit(resource.RLIMIT_NOFILE), []
    # Each spare descriptor takes the operations one step further.
    for spare in range(24):
        number = stamp(sandbox, number + 1) if victim == "storage" else number
        before = len(failures)
        process.rlimit(resource.RLIMIT_NOFILE, (lowest_limit(process, spare), usual[1]))
        try:
            for attempt in (sandbox.snapshot, rig.start):
                try:
                    attempt()
                except AenvError as error:
                    failures.append(error.message)
        finally:
            process.rlimit(resource.RLIMIT_NOFILE, usual)
        if len(failures) == before:
            break
    assert failures
    # A node with no descriptor to spare cannot accept a connection, and so cannot answer.
    assert [one for one in failures if not re.search("Too many open files|lost the connection", one)] == []
    assert process.is_running()
    assert stamp_of(sandbox) == number
    for info in rig.client.sandboxes():
        rig.client.sandbox(info.id).pause()
    rig.assert_sound()


def lowest_limit(process: psutil.Process, spare: int) -> int:
    """The limit is on a descriptor's number, so the gaps between those in use count as spare."""
    taken = {int(name) for name in os.listdir(f"/proc/{process.pid}/fd")}
    return [number for number in range(max(taken) + spare + 2) if number not in taken][spare]


def test_write_waits_only_for_the_hosts_disk_and_not_for_ever(monkeypatch):
    monkeypatch.setattr(full, "PATIENCE_SECONDS", 0.5)
    with pytest.raises(NoSpace):
        full.FullDisk().wait(NoSpace("a limit of the sandbox's own"))
    with (
        pytest.raises(NoSpace) as caught,
        file_errors("write"),
        open("/dev/full", "wb", buffering=0) as device,
    ):
        device.write(b"x")
    disk = full.FullDisk()
    disk.wait(caught.value)
    with pytest.raises(NoSpace):
        for _ in range(10):
            disk.wait(caught.value)
