import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from aenv_cli.errors import Busy, NotFound
from tests.support.guests import count, eventually, sh, start_counter
from tests.support.node import scratch_node


def goes_idle(sandbox):
    return eventually(lambda: sandbox.refresh().idle)


def test_idle_sandbox_is_paused_and_wakes_with_its_timeout_unchanged(client):
    with client.start("tiny", idle_pause=1, timeout=900) as sandbox:
        end = sandbox.info.end_at
        start_counter(sandbox)
        for expected in (1, 2):
            goes_idle(sandbox)
            assert count(sandbox) == expected
        assert sandbox.refresh().end_at == end


def test_sandbox_with_work_stays_awake(client):
    with (
        client.start("tiny", idle_pause=1) as spinning,
        client.start("tiny", idle_pause=1) as commanded,
        client.start("tiny", idle_pause=1) as detached,
    ):
        sh(spinning, "(while :; do :; done) >/dev/null 2>&1 &")
        detached.spawn("sleep 999", detach=True).close()
        with commanded.spawn("sleep 999"), client.start("tiny", idle_pause=3) as idle:
            goes_idle(idle)
            assert [one.refresh().idle for one in (spinning, commanded, detached)] == [False] * 3
        spinning.exec(["killall", "sh"], check=True)
        goes_idle(spinning)


def test_idle_sandbox_still_ends_at_its_timeout(client):
    sandbox = client.start("tiny", idle_pause=1, on_timeout="kill")
    goes_idle(sandbox)
    sandbox.set_timeout(1)
    eventually(lambda: sandbox.id not in [one.id for one in client.sandboxes()])
    with pytest.raises(NotFound):
        sandbox.exec("true")


def test_short_of_memory_the_node_pauses_idle_sandboxes_before_it_refuses(node, client):
    with client.start("tiny") as idle, client.start("tiny") as busy:
        start_counter(idle)
        busy.spawn("sleep 999", detach=True).close()
        # A node with a reserve that no host has adopts them.
        node.kill()
        node.aenv("ls", env={"AENV_MEMORY_RESERVE_MB": str(1 << 30)})

        def refused_with_the_idle_one_paused():
            with pytest.raises(Busy, match="memory"):
                client.start("tiny")
            return idle.refresh().idle

        eventually(refused_with_the_idle_one_paused)
        assert not busy.refresh().idle
        node.aenv("daemon", "stop")
        node.aenv("ls")
        assert count(idle) == 1


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_two_hundred_sandboxes_that_mostly_wait_hold_little_memory(tmp_path):
    period = 180
    with scratch_node(tmp_path / "home") as node:
        client, process = node.client, psutil.Process(node.pid)
        client.pull("tiny")

        def rollout(number):
            time.sleep(random.Random(number).uniform(0, period))
            sandbox = client.start("tiny", memory_mb=1024, idle_pause=3, timeout=0)
            sh(sandbox, f"echo {number} >/dev/shm/number")
            time.sleep(period)
            return int(sh(sandbox, "cat /dev/shm/number"))

        def held():
            try:
                return sum(one.memory_full_info().pss for one in (process, *process.children(recursive=True)))
            except psutil.NoSuchProcess:
                return 0

        with ThreadPoolExecutor(200) as pool:
            rollouts, peak = [pool.submit(rollout, number) for number in range(200)], 0
            while not all(one.done() for one in rollouts):
                peak = max(peak, held())
                time.sleep(2)
        assert [one.result() for one in rollouts] == list(range(200))
        print(f"peak: {peak / 1e6:.0f} MB")
        assert 0 < peak < 3e9
