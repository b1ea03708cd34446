"""The installed wheel on an emulated ARM64 host, whose guests run on its KVM."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from aenv_cli.runtime.boot import find_kernel
from tests.journey.test_main_job import EXPECTED, checkout_as_repository, findings, main_job
from tests.platforms import tour
from tests.platforms.conftest import EMULATION
from tests.support import arm_host
from tests.support.arm_host import ARM64, OUTSIDE
from tests.support.node import scratch_node
from tests.support.oci import push_to, tar_of, write_layout
from tests.support.servers import registry_server, s3_server

pytestmark = [pytest.mark.long, pytest.mark.timeout(7200)]

SMALL = {"AENV_CPUS": "1", "AENV_MEMORY_MB": "256"}
VMMS = [
    "qemu",
    pytest.param(
        "firecracker",
        marks=pytest.mark.skipif(
            arm_host.FIRECRACKER not in os.environ, reason=f"{arm_host.FIRECRACKER} names no program"
        ),
    ),
]


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm-host")
    source = checkout_as_repository(folder / "source")
    # In an environment of its own, the compiler would first build its C libraries again.
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source]
    subprocess.run(build, check=True)
    yield (made := arm_host.make_disk(next(folder.glob("*.whl")), folder))
    made.unlink()


@pytest.mark.parametrize("vmm", VMMS)
def test_the_main_job_runs_on_kvm(disk, tmp_path, vmm):
    layers = [arm_host.unpacked_system("image-1", arm_host.BASICS).read_bytes(), tar_of(arm_host.ACCOUNTS)]
    image = write_layout(tmp_path / "layout", layers, {"Cmd": ["bash"]}, architecture="arm64")
    with registry_server(tmp_path / "registry") as registry, s3_server(tmp_path / "s3") as s3:
        push_to(registry, image, "library/debian:12")
        urls = {"AENV_REGISTRY_MIRROR": f"http://{registry.host}", "AWS_ENDPOINT_URL": s3.endpoint}
        env = s3.env | {name: url.replace("127.0.0.1", OUTSIDE) for name, url in urls.items()}
        status, output = arm_host.run_on_host(
            disk,
            find_kernel("", ARM64),
            main_job("debian:12", saved := f"s3://{s3.bucket}/s1"),
            env | SMALL | {"AENV_VMM": vmm, "AENV_ACCELERATOR": "kvm"},
            [int(url.rpartition(":")[2]) for url in urls.values()],
            tmp_path,
        )
        assert (status, findings(output)) == (0, EXPECTED), output
        check_only_its_disk_runs_here(saved, s3.env, tmp_path / "home")


def check_only_its_disk_runs_here(saved: str, env: dict[str, str], home: Path) -> None:
    with scratch_node(home, env | EMULATION) as node:
        refused = node.aenv("start", "-d", saved, check=False)
        assert "on a linux/arm64 host, which this node can only emulate" in refused.stderr
        booted = node.out("start", "-d", "--cold", saved)
        assert node.out("exec", booted, "sh", "-c", "echo $(uname -m) $(cat /f)") == "aarch64 hi"


@pytest.mark.parametrize("vmm", VMMS)
def test_a_host_with_larger_pages_and_ublk_loses_nothing(disk, tmp_path, vmm):
    script = """
        insmod "$0"
        python3 -c 'import mmap; print("found", mmap.PAGESIZE)'
        id=$(aenv start -d tiny --timeout 0)
        scribble='for page in $(seq $0 7 255); do
            dd if=/dev/urandom of=/dev/shm/f bs=4096 seek=$page count=1 conv=notrunc 2>/dev/null; done'
        for round in 0 1 2; do
            aenv exec $id sh -c "$scribble" $round
            [ $round = 2 ] || aenv snapshot $id
        done
        before=$(aenv exec $id md5sum /dev/shm/f)
        aenv pause $id
        [ "$(aenv exec $id md5sum /dev/shm/f)" = "$before" ] && echo found the same
        ls /dev/ublkb* && echo found ublk
        aenv rm $id
        mkdir shared
        python3 -c "$1" shared
    """
    argv = ["bash", "-ec", script, arm_host.UBLK_MODULE, Path(tour.__file__).read_text()]
    env = SMALL | {"AENV_VMM": vmm, "AENV_ACCELERATOR": "kvm"}
    env |= {"AENV_NETWORK": "tap", "AENV_BLOCK_DEVICE": "ublk"}
    status, output = arm_host.run_on_host(disk, arm_host.kernel_with_16k_pages(), argv, env, [], tmp_path)
    expected = ["found 16384", "found the same", "found ublk", *tour.expected("aarch64")]
    assert (status, findings(output)) == (0, expected), output


def test_x86_runs_there_by_emulation(disk, tmp_path):
    argv = ["aenv", "run", "--platform", "linux/amd64", "tiny", "--", "sh", "-c", "echo found $(uname -m)"]
    env = SMALL | {"AENV_ACCELERATOR": "emulation"}
    status, output = arm_host.run_on_host(disk, find_kernel("", ARM64), argv, env, [], tmp_path)
    assert (status, findings(output)) == (0, ["found x86_64"]), output
