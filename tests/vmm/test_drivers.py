"""What both drivers promise, on real guests."""

import asyncio
import fcntl
import os
import subprocess
from pathlib import Path

import pytest

from aenv_cli.errors import AenvError
from aenv_cli.runtime.vmm import Rates, choose_vmm, qemu_state
from aenv_cli.runtime.vmm.console import CONSOLE_LIMIT, CONSOLE_LOG, last_words, read_log
from aenv_cli.runtime.vmm.firecracker.machine import CONSOLE_PIPE
from tests.vmm.rig import Saved, copy_sparse, first_snapshot, restored, status_of, until

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
FILL = "dd if=/dev/urandom of=/ram/{0} bs=1M count=4 2>/dev/null && md5sum /ram/{0}"


@pytest.fixture(scope="module")
def vmm(run, settings):
    return run(choose_vmm(settings)).vmm


@pytest.fixture(scope="module")
def first(run, vmm, tmp_path_factory):
    return run(first_snapshot(vmm, tmp_path_factory.mktemp("first")))


def test_a_save_that_was_not_committed_is_in_the_next_one(run, vmm, first, tmp_path):
    async def scenario():
        async with restored(vmm, first, tmp_path) as vm:
            sums = [await vm.sh(FILL.format("a"))]
            await vm.save(commit=False)
            await vm.thaw()
            sums.append(await vm.sh(FILL.format("b")))
            await vm.save(commit=False)
            vm.abandon()
            await vm.adopt()
            second = await vm.save()
            await vm.thaw()
            sums.append(await vm.sh(FILL.format("c")))
            third = await vm.save()
        async with restored(vmm, third, tmp_path) as vm:
            assert (await vm.sh("md5sum /ram/a /ram/b /ram/c")).splitlines() == sums
        assert third.layers[-1].stat().st_size < second.layers[-1].stat().st_size

    run(scenario())


def test_the_agent_answers_after_a_bare_freeze_and_a_needless_thaw(run, vmm, first, tmp_path):
    async def scenario():
        async with restored(vmm, first, tmp_path) as vm:
            await vm.sh("echo second >> /ram/note")
            await vm.machine.freeze()
            await vm.thaw()
            await vm.thaw()
            vm.abandon()
            await vm.adopt()
            saved = await vm.save()
        async with restored(vmm, saved, tmp_path) as vm:
            assert await vm.sh("cat /ram/note") == "first\nsecond"

    run(scenario())


def test_a_guest_prints_on_while_no_node_reads_its_console(run, vmm, first, tmp_path):
    flood = "sleep 1; yes 123456789 | head -c 6000 > /dev/ttyS0; echo flooded-$? > /note; sync"

    async def scenario():
        async with restored(vmm, first, tmp_path) as vm:
            # QEMU's console is a socket, which drops everything while nobody is connected.
            for pipe in vm.spec.folder.glob(CONSOLE_PIPE):
                with open(pipe, "rb") as end:
                    fcntl.fcntl(end, fcntl.F_SETPIPE_SZ, 4096)
            await vm.sh(f"touch /note; sync; ({flood}) >/dev/null 2>&1 &")
            vm.abandon()
            ask = ["debugfs", "-R", "cat /note", vm.spec.disks[0].path]
            try:
                await until(
                    lambda: b"flooded-0" in subprocess.run(ask, capture_output=True).stdout, "it ended"
                )
            finally:
                await vm.adopt()
            log = vm.spec.folder / CONSOLE_LOG
            await vm.sh("sleep 1; echo still-here > /dev/ttyS0")
            await until(lambda: b"still-here" in read_log(log), "the console is read again")
            assert log.stat().st_size <= CONSOLE_LIMIT

    run(scenario())


def test_a_panic_ends_the_vmm_and_is_named(run, vmm, first, tmp_path):
    async def scenario():
        async with restored(vmm, first, tmp_path) as vm:
            await vm.sh("(sleep 0.5; echo c > /proc/sysrq-trigger) >/dev/null 2>&1 &")
            await until(lambda: not vm.machine.process.running, "the VMM ended")
        assert "Kernel panic" in last_words(vm.spec.folder)

    run(scenario())


def test_device_state_is_small_enough_to_keep_in_every_manifest(first):
    assert (first.folder / "state").stat().st_size < 64 << 10


def test_damaged_device_state_is_an_error(run, vmm, first, tmp_path):
    state = (first.folder / "state").read_bytes()
    if vmm.platform.vmm == "qemu":
        state = qemu_state.unpack(state)  # Or the damage would be noticed before QEMU sees it.
    (tmp_path / "state").write_bytes(state[:3000])
    for name in ("disk", "memory"):
        (tmp_path / name).symlink_to(first.folder / name)

    async def scenario():
        async with restored(vmm, Saved(tmp_path), tmp_path):
            pass

    with pytest.raises(AenvError, match=r"QEMU has exited: .|snapshot/load failed: ."):
        run(scenario())


def test_the_disk_rate_is_this_nodes_and_not_the_snapshots(run, vmm, first, tmp_path):
    # At two requests a second, 20 take ten seconds and 1,000 outlast the test.
    read = "dd if=/dev/vda of=/dev/null bs=4k count={} iflag=direct"

    async def scenario():
        async with restored(vmm, first, tmp_path, rates=Rates(disk_operations=2)) as vm:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(vm.sh(read.format(20)), 4)
            saved = await vm.save()
        async with restored(vmm, saved, tmp_path) as vm:
            await vm.sh(read.format(1000))

    run(scenario())


@needs_root
def test_a_disk_may_be_a_block_device(run, vmm, first, tmp_path):
    image = copy_sparse(first.folder / "disk", tmp_path / "disk")
    found = subprocess.run(["losetup", "--find", "--show", image], capture_output=True, text=True)
    if found.returncode:
        pytest.skip(f"no loop device: {found.stderr}")
    device, marker = Path(found.stdout.strip()), os.urandom(16).hex()

    async def scenario():
        async with restored(vmm, first, tmp_path, disk=device) as vm:
            await vm.sh(f"echo {marker} | dd of=/dev/vda bs=4k seek=131000 conv=sync oflag=direct")
            await vm.machine.freeze()
            with open(image, "rb") as below:
                assert os.pread(below.fileno(), 32, 131000 * 4096) == marker.encode()

    try:
        run(scenario())
        assert device.stat().st_uid == 0
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)


@needs_root
def test_the_vmm_has_no_privileges_and_mounts_nothing_on_the_host(run, vmm, first, tmp_path):
    async def scenario():
        async with restored(vmm, first, tmp_path) as vm:
            pid = vm.machine.process.pid
            status = status_of(pid)
            assert "0" not in status["Uid"].split() + status["Gid"].split() + status["Groups"].split()
            assert int(status["CapEff"], 16) == int(status["CapPrm"], 16) == 0
            for kind in ("net", "ipc", "uts"):
                assert os.readlink(f"/proc/{pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
            assert str(tmp_path) not in Path("/proc/self/mountinfo").read_text()

    run(scenario())
