"""Snapshots leave out the guest's cache of its disk and its free pages, and nothing that it needs."""

import hashlib
import time

import pytest

from aenv_cli.runtime.vmm.pagemap import anonymous_bytes
from tests.lazy.conftest import MB, local_bytes, manifest_of
from tests.support.guests import count, eventually, fill, sh, start_counter
from tests.support.node import SMALL, scratch_node
from tests.support.sizes import at_full_size

# Each worker allocates, checks and frees memory without a rest: in files of its folder, and in a heap.
# A copy waits through a whole round before it is checked. `/dev/shm/NAME.round` counts the rounds.
WORKER = r"""
name=$1 folder=$2 round=0
renice -n 19 -p $$  # The test gets on sooner, and the workers run whenever it does not.
while :; do
    round=$((round + 1))
    cat /data >$folder/$name.$round
    [ $round = 1 ] || cmp /data $folder/$name.$((round - 1)) || echo "$name: round $round" >>/dev/shm/errors
    rm -f $folder/$name.$((round - 1))
    awk -v n=$round 'BEGIN { s = n "."; for (i = 0; i < 20; i++) s = s s; exit index(s, n "." n) != 1 ||
        length(s) != length(n ".") * 1048576 }' || echo "$name: heap $round" >>/dev/shm/errors
    echo $round >/dev/shm/$name.new; mv /dev/shm/$name.new /dev/shm/$name.round
done
"""
# Waits until each worker has checked all that it had in memory when this began.
CHECK = r"""
for name in ram disk; do eval "$name=$(cat /dev/shm/$name.round)"; done
for name in ram disk; do
    until [ $(cat /dev/shm/$name.round) -ge $(($name + 2)) ]; do sleep 0.1; done
done
cat /dev/shm/errors; dmesg | grep -E 'BUG|Bad page|WARNING|EXT4-fs error|segfault'
md5sum </data; md5sum </dev/shm/kept
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with scratch_node(tmp_path_factory.mktemp("trimming"), SMALL, template="tiny") as node:
        yield node


def newest_memory_mb(node, sandbox) -> float:
    return local_bytes(node, manifest_of(node, sandbox.id).frozen.memory.layers[-1:]) / MB


def sectors_read(sandbox, script: str) -> int:
    """Measured by builtins alone, which read nothing themselves."""
    look = "read _ _ {} _ </sys/block/vda/stat"
    return int(sh(sandbox, f"{look.format('a')}; {script} >/dev/null; {look.format('b')}; echo $((b - a))"))


def test_a_snapshot_holds_neither_the_cache_nor_freed_pages(node):
    with node.client.start("tiny", timeout=0) as sandbox:
        fill(sandbox, "/data", 40)
        expected = hashlib.md5(sandbox.exec("cat /run/seed", check=True).stdout * 40).hexdigest()
        sh(sandbox, "cp /data /dev/shm/freed; rm /dev/shm/freed; echo kept >/dev/shm/note")
        sandbox.snapshot()
        assert newest_memory_mb(node, sandbox) < 10
        # The VMM still has the old content of those pages, which the next snapshot must not take for new.
        sandbox.snapshot()
        assert newest_memory_mb(node, sandbox) < 5
        assert sectors_read(sandbox, "cat /data") >= 40 * MB // 512
        sandbox.pause()
        assert newest_memory_mb(node, sandbox) < 10
        assert sh(sandbox, "cat /dev/shm/note; md5sum </data").split() == ["kept", expected, "-"]


def test_freed_pages_stay_out_once_the_balloon_has_returned_most_of_them(node):
    with node.client.start("tiny", timeout=0) as sandbox:
        fill(sandbox, "/data", 40)
        sh(sandbox, "cp /data /dev/shm/freed")
        vmm = node.machine_pid(sandbox.id)
        full = anonymous_bytes(vmm)
        sh(sandbox, "rm /dev/shm/freed")
        sandbox.snapshot()
        eventually(lambda: anonymous_bytes(vmm) < full - 50 * MB)
        sandbox.snapshot()
        assert newest_memory_mb(node, sandbox) < 5


@pytest.mark.long
def test_a_pause_keeps_what_is_not_on_the_disk_yet(node):
    with node.client.start("tiny", timeout=0) as sandbox:
        sh(sandbox, "echo 100 >/proc/sys/vm/dirty_background_ratio; echo 100 >/proc/sys/vm/dirty_ratio")
        fill(sandbox, "/clean", 30)
        sh(sandbox, "sync")
        fill(sandbox, "/dirty", 12)
        expected = sh(sandbox, "md5sum /dirty")
        sandbox.pause()
        assert 12 < newest_memory_mb(node, sandbox) < 25
        assert sh(sandbox, "md5sum /dirty") == expected


@pytest.mark.long
def test_the_cache_can_be_kept(fresh):
    node = fresh("tiny", trim_cache="false")
    with node.client.start("tiny", timeout=0) as sandbox:
        fill(sandbox, "/data", 30)
        sh(sandbox, "cp /data /dev/shm/freed; rm /dev/shm/freed")
        sandbox.snapshot()
        assert 30 < newest_memory_mb(node, sandbox) < 40
        assert sectors_read(sandbox, "cat /data") == 0


@pytest.mark.long
def test_a_guest_that_does_not_answer_is_saved_whole(node):
    with node.client.start("tiny", timeout=0) as sandbox:
        fill(sandbox, "/data", 30)
        expected = sh(sandbox, "sync; md5sum /data")
        freezer = "/sys/fs/cgroup/frozen"
        stall = f"mkdir {freezer}; echo 1 >{freezer}/cgroup.procs; sleep 1; echo 1 >{freezer}/cgroup.freeze"
        sh(sandbox, f"({stall}; sleep 15; echo 0 >{freezer}/cgroup.freeze) </dev/null >/dev/null 2>&1 &")
        time.sleep(5)
        sandbox.pause()
        assert newest_memory_mb(node, sandbox) > 30
        assert sh(sandbox, "md5sum /data") == expected


def test_the_cache_of_a_template_stays(node, images):
    warm, cold = "/filler/1-0000", "/filler/1-000[1-4]"
    node.aenv(
        "pull", images.with_filler(1, 40 * MB), "--name", "warm", "--ready-cmd", f"cat {warm} >/dev/null"
    )
    with node.client.start("warm", timeout=0) as sandbox:
        assert sectors_read(sandbox, f"cat {cold}") >= 32 * MB // 512
        sandbox.pause()
        assert newest_memory_mb(node, sandbox) < 10
        assert sectors_read(sandbox, f"cat {warm}") < MB // 512
        assert sectors_read(sandbox, f"cat {cold}") >= 32 * MB // 512
        # A warm file that has been replaced by a FIFO holds up no later trim.
        sh(sandbox, f"rm {warm}; mkfifo {warm}")
        sandbox.pause()
        assert newest_memory_mb(node, sandbox) < 10


@pytest.mark.parametrize(
    ("rounds", "cpus", "memory_mb"), [(1, 1, 256), at_full_size(10, 1, 256), at_full_size(6, 2, 4096)]
)
def test_a_busy_guest_keeps_its_memory_and_files(node, rounds, cpus, memory_mb):
    def check(guest, counted: int) -> None:
        assert sh(guest, CHECK, timeout=120) == expected
        assert count(guest) == counted

    def change_much() -> None:
        sh(sandbox, "cat /cached >/dev/null; cp /cached /dev/shm/freed; rm /dev/shm/freed")

    with node.client.start("tiny", timeout=0, cpus=cpus, memory_mb=memory_mb) as sandbox:
        sh(sandbox, "dmesg -c")  # On an emulated host's KVM, the boot itself leaves a warning.
        start_counter(sandbox)
        for path, megabytes in (("/data", 2), ("/dev/shm/kept", 4), ("/cached", 32)):
            fill(sandbox, path, megabytes)
        expected = sh(sandbox, "sync; md5sum </data; md5sum </dev/shm/kept")
        sh(sandbox, "cat >/worker; touch /dev/shm/errors", input=WORKER)
        for name, folder in (("ram", "/dev/shm"), ("disk", "/var/tmp")):
            start = f"sh /worker {name} {folder} </dev/null >>/dev/shm/errors 2>&1 &"
            sh(sandbox, f"echo 0 >/dev/shm/{name}.round; {start}")
        snapshots = []
        for number in range(1, rounds + 1):
            change_much()
            snapshots.append(sandbox.snapshot())
            assert newest_memory_mb(node, sandbox) < 32
            change_much()
            with sandbox.fork() as (child,):
                check(child, number)
            # Every other round leaves its VMM running, whose saves then build on each other.
            if number % 2:
                change_much()
                sandbox.pause()
                assert newest_memory_mb(node, sandbox) < 32
            check(sandbox, number)
        for number, snapshot in enumerate(snapshots, 1):
            with node.client.start(snapshot) as restored:
                check(restored, number)
            node.client.remove_snapshot(snapshot)
