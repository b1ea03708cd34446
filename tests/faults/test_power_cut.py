"""A whole emulated host is killed while it saves sandboxes, and then booted again on the same disk."""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from tests.faults.rig import size_from
from tests.support.node import CHECKOUT


@contextmanager
def life(disk, first_stamp):
    """Yield what the host tells. At the end its power is cut: its page cache and its processes are lost."""
    program = [sys.executable, "-m", "tests.faults.host_life", str(first_stamp)]
    env = os.environ | {"AENV_HOME": "/mnt/home", "AENV_MEMORY_MB": "256", "AENV_CPUS": "1"}
    del env["PYTHONPATH"]  # The rig's trip wires stay out here.
    argv = ["scripts/lab.sh", "--disk", disk, "--timeout", "1200", *program]
    with subprocess.Popen(argv, cwd=CHECKOUT, env=env, stdout=subprocess.PIPE) as lab:
        try:
            yield map(json.loads, lab.stdout)
        finally:
            for process in psutil.Process(lab.pid).children(recursive=True):
                if process.name().startswith("qemu-system"):
                    process.kill()


@pytest.mark.long
@pytest.mark.timeout(0)
def test_what_was_synced_survives_and_the_rest_is_whole_or_absent(shared_rig, tmp_path):
    """The rig has downloaded what the lab, which has no network, needs."""
    if os.geteuid() or os.environ.get("AENV_LAB"):
        pytest.skip("the lab needs root, and does not run in itself")
    disk, chance, synced = tmp_path / "disk.img", random.Random(1), []
    subprocess.run(["mke2fs", "-q", "-t", "ext4", disk, "8G"], check=True, capture_output=True)
    for cuts in range((total := size_from("TEST_POWER_CUTS", 3)) + 1):
        with life(disk, first := 300 * cuts + 3) as told:
            if cuts:
                print(found := next(told))
                assert found["problems"] == []
                assert found["state"] in ("paused", "crashed")
                assert found["worker"] >= synced[-1]["saved"]
                assert {f"s{one['saved']}" for one in synced if one["snapshot"]} <= found["snapshots"].keys()
                assert all(name == f"s{number}" for name, number in found["snapshots"].items())
            if cuts < total:
                for _ in range(chance.randint(4, 6)):
                    print(saved := next(told))
                    synced += [saved] if saved["sync"] else []
                assert synced[-1]["saved"] >= first
                time.sleep(chance.choice([0, chance.uniform(0, 4)]))
    disk.unlink()
