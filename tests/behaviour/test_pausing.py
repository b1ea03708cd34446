import os
import signal

import pytest

from aenv_cli.errors import Conflict
from tests.support.guests import count, eventually, sh, start_counter


def test_ten_rounds_of_pause_and_resume_lose_nothing(sandbox):
    start_counter(sandbox)
    for round_ in range(1, 11):
        # Odd rounds leave the write in the guest's memory, and even ones put it on the disk alone.
        flush = "" if round_ % 2 else "; sync; echo 3 >/proc/sys/vm/drop_caches"
        sh(sandbox, f"echo {round_} >>/rounds{flush}")
        assert count(sandbox) == round_
        assert sandbox.pause().state == "paused"
        assert sandbox.resume().state == "running"
    assert sh(sandbox, "cat /rounds").split() == [str(number) for number in range(1, 11)]
    assert count(sandbox) == 11


def test_paused_sandbox_has_no_process(node, client):
    with client.start("tiny") as sandbox:
        machine = node.machine_pid(sandbox.id)
        sandbox.pause()
        assert not os.path.exists(f"/proc/{machine}")
        # Standbys end a second after the last sandbox, which leaves the node and the storage process.
        eventually(lambda: not node.machines() and len(node.processes()) == 2, 15)


def test_repeating_a_pause_or_a_resume_is_no_error(sandbox):
    assert [sandbox.pause().state, sandbox.pause().state] == ["paused", "paused"]
    assert [sandbox.resume().state, sandbox.resume().state] == ["running", "running"]


def test_timeout_pauses_and_a_command_resumes(sandbox):
    start_counter(sandbox)
    assert count(sandbox) == 1
    sandbox.set_timeout(1)
    eventually(lambda: sandbox.refresh().state == "paused")
    assert count(sandbox) == 2


def test_sandbox_outlives_the_node(node, client, sandbox):
    start_counter(sandbox)
    client.remove_snapshot(sandbox.snapshot())
    assert count(sandbox) == 1
    machine = node.machine_pid(sandbox.id)
    node.kill()
    node.aenv("ls")
    assert (count(sandbox), node.machine_pid(sandbox.id)) == (2, machine)
    sandbox.pause()
    assert count(sandbox) == 3


def test_crash_goes_back_to_the_last_snapshot_or_to_the_newest_disk(node, client, sandbox):
    start_counter(sandbox)
    sh(sandbox, "echo old >/f")
    sandbox.pause()
    sh(sandbox, "echo new >/f; sync")
    assert count(sandbox) == 1
    os.kill(node.machine_pid(sandbox.id), signal.SIGKILL)
    eventually(lambda: sandbox.refresh().state == "crashed")
    with pytest.raises(Conflict, match="has crashed"):
        sandbox.exec("true")
    with client.start(sandbox.id, cold=True) as salvaged:
        assert sh(salvaged, "cat /f") == "new"
    sandbox.resume()
    assert (sh(sandbox, "cat /f"), count(sandbox)) == ("old", 1)
