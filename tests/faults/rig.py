"""A scratch node whose processes a test can stop at a named step, kill, and then inspect."""

import json
import os
import select
import socket
import sqlite3
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from aenv_cli.client import Client, Sandbox
from aenv_cli.runtime.storage import layers_of_disks
from aenv_cli.runtime.storage.fuse.mounts import MAX_MOUNTS
from aenv_cli.runtime.storage.mount import mount_path
from tests.support.fork_servers import SITE
from tests.support.guests import sh
from tests.support.node import CHECKOUT, ScratchNode, scratch_node

PATIENCE = 120
# The first block of /stamp bypasses the guest's cache, so the two copies show memory and disk apart.
_STAMP = (
    "echo {0} >/dev/shm/stamp; "
    "dd if=/dev/shm/stamp of=/stamp bs=4096 conv=sync,notrunc,fsync oflag=direct status=none"
)
_READ_DISK = "dd if=/stamp bs=4096 iflag=direct status=none"


def size_from(variable: str, default: int) -> int:
    return int(os.environ.get(variable, default))


def stamp(sandbox: Sandbox, number: int) -> int:
    sh(sandbox, _STAMP.format(number))
    return number


def disk_stamp(sandbox: Sandbox) -> int:
    return int(sh(sandbox, _READ_DISK).strip("\0"))


def stamp_of(sandbox: Sandbox) -> int:
    in_memory, on_disk = sh(sandbox, f"cat /dev/shm/stamp; {_READ_DISK}").strip("\0").split()
    assert in_memory == on_disk, "the memory and the disk are from different moments"
    return int(in_memory)


def kill(*processes: psutil.Process) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    # One that waits for a storage process which a wire holds cannot end yet.
    deadline = time.monotonic() + 5
    while any(map(_has_threads, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _has_threads(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


class Rig:
    def __init__(self, node: ScratchNode, wires: Path) -> None:
        self.node = node
        self.home = node.home
        self.client = Client("", home=node.home.root)
        self._wires = wires

    def start(self, target="tiny", **options) -> Sandbox:
        return self.client.start(target, timeout=0, **options)

    def processes(self, kind: str) -> list[psutil.Process]:
        """`kind` is "node", "storage" or "vmm"."""

        def kind_of(process: psutil.Process) -> str:
            words = process.info["cmdline"] or ()
            if "aenv_cli.server" in words:
                return "node"
            return "storage" if "aenv_cli.runtime.storage" in words else "vmm"

        return [process for process in self.node.processes() if kind_of(process) == kind]

    def machine_of(self, sandbox: Sandbox) -> dict:
        ((record,),) = self.sql("SELECT record FROM sandboxes WHERE id = ?", sandbox.id)
        return json.loads(record)["machine"]

    def vmm_of(self, sandbox: Sandbox) -> psutil.Process:
        return psutil.Process(self.machine_of(sandbox)["pid"])

    def kill(self, *kinds: str) -> None:
        kill(*(process for kind in kinds for process in self.processes(kind)))

    @contextmanager
    def at(self, step: str, act: Callable[[], object]) -> Iterator[None]:
        """Hold the first thread that reaches `step`, such as "before-commit", while `act` runs.

        The block ends once that has happened. wires/sitecustomize.py lists the steps.
        """
        path = self._wires / step

        def watch() -> bool:
            if is_reached := listener in select.select([listener, called_off], [], [], PATIENCE)[0]:
                # Closing the listener lets go of other threads that have met the wire at the same moment.
                with listener, listener.accept()[0]:
                    path.unlink()
                    act()
            return is_reached

        called_off, call_off = socket.socketpair()
        with socket.socket(socket.AF_UNIX) as listener, called_off, call_off, ThreadPoolExecutor(1) as pool:
            listener.bind(str(path))
            listener.listen()
            watching = pool.submit(watch)
            try:
                yield
            except BaseException:
                call_off.close()
                raise
            finally:
                wait([watching])
                path.unlink(missing_ok=True)
        assert watching.result(), f"nothing reached the step {step}\n{self.node.log()[-2000:]}"

    def sql(self, query: str, *values: object) -> list[tuple]:
        with closing(sqlite3.connect(self.home.catalog, isolation_level=None)) as catalog:
            return catalog.execute(query, values).fetchall()

    def holds_deleted_files(self) -> bool:
        (storage,) = self.processes("storage")
        with suppress(FileNotFoundError):
            links = [os.readlink(link) for link in Path(f"/proc/{storage.pid}/fd").iterdir()]
            return any(link.startswith(str(self.home.root)) and link.endswith("(deleted)") for link in links)
        return True

    def leftovers(self) -> list[str]:
        """List what should not exist while no sandbox runs."""
        layers = self.home.layers
        needed = {layer for (layer,) in self.sql("SELECT layer FROM links")}
        unused = """SELECT id FROM snapshots WHERE kind = 'internal'
            AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE snapshots.id IN (snapshot, salvage))
            AND NOT EXISTS (SELECT 1 FROM volumes WHERE snapshots.id = snapshot)"""
        files = [
            path
            for path in layers.iterdir()
            if path.name.startswith(".")
            or (path.is_file() and (path.stem not in needed or path.suffix not in (".lsmt", ".origin")))
        ]
        workspaces = sorted(layers.glob("writable/*"))
        cores = range(min(len(os.sched_getaffinity(0)), MAX_MOUNTS))
        one_for_each_core = [str(mount_path(self.home.run, number)) for number in cores]
        found = [
            *files,
            *workspaces[:-1],
            *layers.glob("writable/*/*"),
            *layers_of_disks(layers),
            *self.home.run.glob("machines/*"),
            *self.sql(unused),
            *self.processes("vmm"),
            *self.processes("storage")[1:],
            *(Counter(self.node.mounts()) - Counter(one_for_each_core)),
        ]
        return list(map(str, found))

    def assert_sound(self) -> None:
        """With no sandbox running: the home is whole, and the node tidies it without being asked."""
        assert self.client.fsck().problems == []
        deadline = time.monotonic() + PATIENCE / 2
        while (left := self.leftovers()) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert not left, f"{left}\n{self.node.log()[-2000:]}"

    def clear(self) -> None:
        for info in self.client.sandboxes():
            self.client.sandbox(info.id).remove()
        for snapshot in self.client.snapshots():
            if snapshot.names != ("tiny",):
                self.client.remove_snapshot(snapshot)
        self.client.volumes.prune(every=True)


@contextmanager
def rig_at(root: Path) -> Iterator[Rig]:
    search = [str(Path(__file__).with_name("wires")), str(CHECKOUT), str(SITE)]
    # A socket's path must be short. The client starts a node again after each kill, with our environment.
    with tempfile.TemporaryDirectory(prefix="wires-") as wires, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(search))
        patch.setenv("TRIP_WIRES", wires)
        patch.setenv("AENV_MEMORY_MB", "256")
        patch.setenv("AENV_DISK_RESERVE_MB", "0")
        patch.setenv("AENV_VMM", os.environ.get("AENV_VMM", "qemu"))
        with scratch_node(root, template="tiny") as node, closing((rig := Rig(node, Path(wires))).client):
            yield rig
