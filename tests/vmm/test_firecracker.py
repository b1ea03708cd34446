"""What only Firecracker does, on the real program."""

import errno
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from aenv_cli.runtime.vmm.confine import has_user_namespaces
from aenv_cli.runtime.vmm.firecracker import Firecracker
from aenv_cli.runtime.vmm.firecracker.jail import TUN
from aenv_cli.runtime.vmm.host import KVM
from tests.vmm.rig import Saved, first_snapshot, restored, status_of
from tests.vmm.unprivileged import NOBODY


@pytest.fixture(scope="module")
def vmm(settings_for):
    return Firecracker.find(settings_for("firecracker"))


@pytest.fixture(scope="module")
def first(run, vmm, tmp_path_factory):
    return run(first_snapshot(vmm, tmp_path_factory.mktemp("first")))


@pytest.fixture
def jailed(vmm):
    if not vmm.jailer:
        pytest.skip("needs root and a jailer")
    return vmm


async def _notes(vmm, saved, parent) -> list[str]:
    async with restored(vmm, saved, parent) as vm:
        return (await vm.sh("cat /ram/note")).split()


def test_the_jail_holds_only_the_machines_own_files(run, jailed, first, tmp_path):
    async def scenario():
        async with restored(jailed, first, tmp_path) as vm:
            root = Path(f"/proc/{vm.machine.process.pid}/root")
            assert {"drive0", "memory", "dev"} <= set(os.listdir(root))
            assert not {"etc", "proc", "home", "kernel"} & set(os.listdir(root))
            assert status_of(vm.machine.process.pid)["NSpid"].split()[-1] == "1"
            with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
                (root / "memory").open("r+b")
            assert "virtio" in await vm.sh("cat /sys/class/misc/hw_random/rng_available")

    run(scenario())


def test_a_snapshot_moves_out_of_the_jail_and_back(run, jailed, first, tmp_path):
    async def scenario():
        async with restored(Firecracker(jailed.program), first, tmp_path) as vm:
            assert status_of(vm.machine.process.pid)["Uid"].split()[0] != "0"
            await vm.sh("echo unjailed >> /ram/note")
            saved = await vm.save()
        assert await _notes(jailed, saved, tmp_path) == ["first", "unjailed"]

    run(scenario())


def test_a_snapshot_moves_to_a_user_without_root_and_back(run, jailed, first, tmp_path):
    if not has_user_namespaces() or not KVM.stat().st_mode & 0o060 or not TUN.stat().st_mode & 0o006:
        pytest.skip(f"needs user namespaces, and {KVM} and {TUN} open to users")
    with tempfile.TemporaryDirectory() as name:
        for path in (*first.folder.iterdir(), jailed.program):
            target = Path(name, "firecracker" if path == jailed.program else path.name)
            subprocess.run(["cp", "--sparse=always", path, target], check=True)
            shutil.chown(target, NOBODY)
        shutil.chown(name, NOBODY)
        done = subprocess.run(
            [sys.executable, "-m", "tests.vmm.unprivileged", name], capture_output=True, text=True
        )
        if "needs user namespaces" in done.stderr:
            pytest.skip("this host gives user namespaces to root only")
        assert done.returncode == 0, done.stderr
        assert run(_notes(jailed, Saved(Path(done.stdout.strip())), tmp_path)) == ["first", "nobody"]


def test_the_diff_goes_to_the_disk_when_memory_is_short(run, vmm, first, tmp_path, monkeypatch):
    async def scenario():
        async with restored(vmm, first, tmp_path) as vm:
            await vm.sh("echo spilled >> /ram/note")
            with monkeypatch.context() as patch:
                patch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1 << 20))
                await vm.save(commit=False)
            assert list(vm.spec.folder.rglob("memory.diff"))
            await vm.thaw()
            saved = await vm.save()
            assert not list(vm.spec.folder.rglob("memory.diff"))
        assert await _notes(vmm, saved, tmp_path) == ["first", "spilled"]

    run(scenario())
