"""Real guests on ublk disks, and what is left when one of the processes is killed."""

import os
import signal
from pathlib import Path

import pytest

from tests.storage.test_ublk import needs_ublk
from tests.support.guests import count, eventually, fill, sh, start_counter
from tests.support.node import scratch_node

pytestmark = [needs_ublk, pytest.mark.timeout(1800)]


def devices() -> set[Path]:
    return set(Path("/dev").glob("ublk[bc][0-9]*"))


def kill_vmm(node, sandbox) -> None:
    os.kill(node.client.inspect(sandbox.id)["vmmPid"], signal.SIGKILL)


def kill_storage(node, _) -> None:
    (storage,) = [one for one in node.processes() if "aenv_cli.runtime.storage" in one.info["cmdline"]]
    storage.kill()


def test_a_guest_on_ublk_pauses_resumes_and_leaves_no_device(tmp_path):
    others = devices()
    with scratch_node(tmp_path, {"AENV_BLOCK_DEVICE": "ublk", "AENV_MEMORY_MB": "256"}) as node:
        sandbox = node.client.start("tiny", timeout=0)
        eventually(lambda: len(devices() - others) == 2)
        start_counter(sandbox)
        fill(sandbox, "/file", 2)
        checksum, reread = sh(sandbox, "sync; md5sum /file"), "echo 3 >/proc/sys/vm/drop_caches; md5sum /file"
        sandbox.pause()
        eventually(lambda: devices() == others)
        assert (sh(sandbox, reread), count(sandbox)) == (checksum, 1)

        for kill in (kill_vmm, kill_storage):
            kill(node, sandbox)
            eventually(lambda: sandbox.refresh().state == "crashed" and devices() == others, 300)
            sandbox.resume()
            assert (sh(sandbox, reread), count(sandbox)) == (checksum, 1)

        node.kill()
        assert count(node.client.sandbox(sandbox.id)) == 2
        node.aenv("daemon", "stop")
        assert devices() == others

        node.env["AENV_BLOCK_DEVICE"] = "fuse"
        assert (sh(node.client.sandbox(sandbox.id), reread), count(sandbox)) == (checksum, 3)
        assert devices() == others
