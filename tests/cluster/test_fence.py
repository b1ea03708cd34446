"""The watchdog, on processes that stand in for VMMs."""

import os
import signal
import sys

import psutil
import pytest

from aenv_cli.cluster.membership.fence import Fence
from aenv_cli.cluster.membership.watchdog import clock
from aenv_cli.config import Home
from aenv_cli.runtime.machine.services import machines_folder
from aenv_cli.runtime.vmm.process import start_child
from tests.support.sdks import eventually
from tests.support.threads import can_run

# The first thread waits in the kernel where only SIGKILL wakes it, as for a block whose store is away.
BLOCKED = """
import os, threading, time
threading.Thread(target=time.sleep, args=[600]).start()
os.mkfifo("fifo")
os.posix_spawnp("true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, "fifo", os.O_RDONLY, 0)])
"""


@pytest.fixture
def start_vmm(request):
    def start(home: Home, name: str, argv=("sleep", "600")) -> psutil.Process:
        folder = machines_folder(home) / name
        folder.mkdir(parents=True)
        child = start_child(argv, folder)
        request.addfinalizer(lambda: (os.killpg(child.pid, signal.SIGKILL), child.wait()))
        return psutil.Process(child.pid)

    return start


def is_stopped(process: psutil.Process) -> bool:
    return process.status() == psutil.STATUS_STOPPED


def watchdogs(home: Home) -> list[psutil.Process]:
    return [one for one in psutil.Process().children() if str(home.run / "permit") in _words(one)]


def _words(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def test_only_the_homes_vmms_stop_and_only_without_a_permit(tmp_path, start_vmm, request):
    home, other = Home.at(tmp_path / "home"), Home.at(tmp_path / "other")
    own, foreign = start_vmm(home, "first"), start_vmm(other, "first")
    fence = Fence(home)
    request.addfinalizer(fence.dismiss)

    fence.permit(clock() + 0.2)
    eventually(lambda: is_stopped(own))
    late = start_vmm(home, "late")
    eventually(lambda: is_stopped(late))
    assert not fence.is_open
    assert not is_stopped(foreign)

    Fence(home).guard()
    (watchdog,) = watchdogs(home)
    watchdog.kill()
    eventually(lambda: fence.permit(clock() + 600) or not (is_stopped(own) or is_stopped(late)))
    assert fence.is_open


def test_the_vcpus_stop_while_the_vmms_first_thread_is_blocked(tmp_path, start_vmm, request):
    home = Home.at(tmp_path)
    vmm = start_vmm(home, "blocked", [sys.executable, "-c", BLOCKED])
    eventually(lambda: vmm.children() and vmm.status() == psutil.STATUS_DISK_SLEEP)
    (vcpu,) = (psutil.Process(thread.id) for thread in vmm.threads() if thread.id != vmm.pid)
    assert can_run(vmm.pid)
    fence = Fence(home)
    request.addfinalizer(fence.dismiss)

    fence.permit(0)
    eventually(lambda: is_stopped(vcpu) and not can_run(vmm.pid), 30)
    assert vmm.status() == psutil.STATUS_DISK_SLEEP

    fence.permit(clock() + 600)
    eventually(lambda: not is_stopped(vcpu))
    assert can_run(vmm.pid)


def test_a_stopped_vmm_does_not_pass_for_running_while_it_is_killed(tmp_path, start_vmm):
    script = "import os, signal; held = b'x' * (200 << 20); os.kill(os.getpid(), signal.SIGSTOP)"
    vmm = start_vmm(Home.at(tmp_path), "large", [sys.executable, "-c", script])
    eventually(lambda: is_stopped(vmm))
    vmm.kill()
    while vmm.status() != psutil.STATUS_ZOMBIE:  # Freeing its memory takes a while.
        assert not can_run(vmm.pid)
