"""The control plane, through the newest Python SDK."""

from datetime import UTC, datetime, timedelta

import pytest
from e2b import (
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

from tests.support.sdks import eventually

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def test_a_process_goes_on_after_a_pause_and_in_a_fork(sandbox):
    handle = sandbox.commands.run(
        'x=kept; read word; echo "$x $word"', background=True, stdin=True, timeout=0
    )
    assert sandbox.pause()
    assert not sandbox.pause()
    assert not sandbox.is_running()
    with pytest.raises(TimeoutException):
        sandbox.commands.run("true")
    resumed = Sandbox.connect(sandbox.sandbox_id)
    (fork,) = resumed.fork(timeout=120)
    for one, word in ((fork, "fork"), (sandbox, "parent")):
        again = one.commands.connect(handle.pid)
        one.commands.send_stdin(handle.pid, f"{word}\n")
        assert again.wait().stdout == f"kept {word}\n"
    assert fork.commands.run("echo $E2B_SANDBOX_ID").stdout == f"{fork.sandbox_id}\n"


def test_connect_gives_what_a_command_wrote_while_nobody_listened(sandbox):
    handle = sandbox.commands.run("read word; echo $word; echo oops >&2; >done", background=True, stdin=True)
    sandbox.pause()
    sandbox.connect()
    sandbox.commands.send_stdin(handle.pid, "unheard\n")
    sandbox.commands.run("until [ -e done ]; do sleep 0.05; done")
    end = sandbox.commands.connect(handle.pid).wait()
    assert (end.exit_code, end.stdout, end.stderr) == (0, "unheard\n", "oops\n")


def test_a_snapshot_starts_sandboxes_and_a_disk_only_pause_boots_again(server):
    sandbox = Sandbox.create("tiny")
    sandbox.files.write("note", "saved")
    boot, snapshot = sandbox.files.read(BOOT_ID), sandbox.create_snapshot()
    assert [one.snapshot_id for one in sandbox.list_snapshots().next_items()] == [snapshot.snapshot_id]
    with Sandbox.create(snapshot.snapshot_id) as copy:
        assert (copy.files.read("note"), copy.files.read(BOOT_ID)) == ("saved", boot)
    sandbox.pause(keep_memory=False)
    sandbox.connect()
    assert sandbox.files.read("note") == "saved"
    assert sandbox.files.read(BOOT_ID) != boot
    assert sandbox.kill()
    assert not sandbox.kill()
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)


def test_listing_filters_and_pages(server):
    label = {"run id": "a&b=c%20"}
    first, second, third = (Sandbox.create("tiny", metadata=label) for _ in range(3))
    Sandbox.create("tiny", metadata={"run id": "other"})
    second.pause()
    pages = Sandbox.list(SandboxQuery(metadata=label), limit=2)
    ids = [[info.sandbox_id for info in pages.next_items()] for _ in range(2)]
    assert (ids, pages.has_next) == ([[third.sandbox_id, second.sandbox_id], [first.sandbox_id]], False)
    (paused,) = Sandbox.list(SandboxQuery(state=[SandboxState.PAUSED])).next_items()
    assert (paused.sandbox_id, paused.metadata) == (second.sandbox_id, label)


def test_at_its_timeout_a_sandbox_is_killed_or_paused_and_traffic_resumes_it(server):
    doomed = Sandbox.create("tiny", timeout=1)
    kept = Sandbox.create("tiny", lifecycle={"on_timeout": "pause", "auto_resume": True}, timeout=100)
    kept.files.write("note", "kept")
    kept.set_timeout(1)
    eventually(lambda: kept.get_info().state == SandboxState.PAUSED and not doomed.is_running())
    with pytest.raises(SandboxNotFoundException):
        doomed.get_info()
    assert kept.commands.run("cat note").stdout == "kept"
    assert kept.get_info().end_at > datetime.now(UTC) + timedelta(seconds=200)


def test_metrics(sandbox):
    (metric, *_) = sandbox.get_metrics()
    assert metric.cpu_count == sandbox.get_info().cpu_count
    assert 0 < metric.mem_used < metric.mem_total <= 1 << 30
    assert 0 < metric.disk_used < metric.disk_total
    assert sandbox.get_metrics(end=datetime.now(UTC) - timedelta(hours=1)) == []


def test_a_missing_volume_or_template_is_named(server):
    with pytest.raises(SandboxException, match="no volume 'shared'"):
        Sandbox.create("tiny", volume_mounts={"/data": "shared"})
    with pytest.raises(SandboxException, match="no-such-template"):
        Sandbox.create("no-such-template")
