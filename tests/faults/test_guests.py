"""Guests that die, hang or flood. The node and the neighbours must not notice."""

import pytest

from aenv_cli.errors import AenvError
from tests.faults.rig import stamp, stamp_of
from tests.support.guests import eventually, sh


@pytest.fixture(scope="module")
def neighbour(shared_rig):
    with shared_rig.start() as sandbox:
        stamp(sandbox, 7)
        sandbox.snapshot("stamped")
        yield sandbox
        assert stamp_of(sandbox) == 7


@pytest.fixture
def sandbox(shared_rig, neighbour):
    node = shared_rig.node.pid
    with shared_rig.start("stamped") as started:
        yield started
    assert shared_rig.node.pid == node
    shared_rig.client.collect()  # It ends the standbys.
    assert len(shared_rig.processes("vmm")) == 1


@pytest.mark.parametrize(
    ("deed", "reason"),
    [
        ("echo c >/proc/sysrq-trigger", "Kernel panic"),
        ("poweroff -f", "Power down"),
        pytest.param("reboot -f", "reboot", marks=pytest.mark.long),
    ],
)
def test_guest_that_ends_itself_is_shown_as_crashed(sandbox, deed, reason):
    with pytest.raises(AenvError):
        sandbox.exec(f"echo 8 >/dev/shm/stamp; {deed}; sleep 600")
    eventually(lambda: sandbox.refresh().state == "crashed")
    assert reason in sandbox.info.crash_reason
    sandbox.resume()
    assert stamp_of(sandbox) == 7


def test_vmm_that_dies_of_a_signal_is_shown_with_it(shared_rig, sandbox):
    shared_rig.vmm_of(sandbox).kill()
    eventually(lambda: sandbox.refresh().state == "crashed")
    assert "signal 9" in sandbox.info.crash_reason


def test_guest_that_hangs_can_be_rolled_back(shared_rig, sandbox):
    shared_rig.vmm_of(sandbox).suspend()
    sandbox.rollback("stamped")
    assert stamp_of(sandbox) == 7


@pytest.mark.long
def test_nothing_waits_for_ever_on_a_guest_that_hangs(shared_rig, sandbox):
    vmm = shared_rig.vmm_of(sandbox)
    vmm.suspend()
    for attempt in (lambda: sandbox.exec("true"), sandbox.snapshot):
        with pytest.raises(AenvError):
            attempt()
    vmm.resume()
    assert stamp_of(sandbox) == 7


def test_floods_of_output_take_bounded_room_and_hold_nothing_up(shared_rig, sandbox):
    (node,) = shared_rig.processes("node")
    before = node.memory_info().rss
    with sandbox.spawn("cat /dev/zero >/dev/console & cat /dev/zero") as unread:
        next(iter(unread))
        sandbox.snapshot()
        sandbox.pause()
    assert node.memory_info().rss - before < 64 << 20
    sh(sandbox, "killall cat || :")
    assert stamp_of(sandbox) == 7


@pytest.mark.long
def test_guest_that_wipes_its_disk_harms_only_itself(sandbox):
    sandbox.exec("dd if=/dev/zero of=/dev/vda bs=1M count=4 oflag=direct; rm -rf /bin /etc /usr /stamp")
    sandbox.pause()
    sandbox.rollback("stamped")
    assert stamp_of(sandbox) == 7
