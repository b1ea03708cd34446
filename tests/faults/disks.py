"""A small ext4 file system of the test's own, to fill up and to cut the power of."""

import errno
import fcntl
import os
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

_SHUT_DOWN, _WITHOUT_FLUSHING = 0x8004587D, 2


class SmallDisk:
    def __init__(self, folder: Path) -> None:
        self.image, self.path = folder / "disk.img", folder / "disk"
        self._filler = self.path / "filler"

    def mount(self) -> None:
        # With a journal that commits only when asked, a power cut takes all that was not flushed.
        done = subprocess.run(["mount", "-o", "loop,commit=600", self.image, self.path], capture_output=True)
        if done.returncode:
            pytest.skip(f"cannot mount a loop device: {done.stderr.decode().strip()}")

    def unmount(self) -> None:
        subprocess.run(["umount", "--recursive", "--lazy", self.path], check=True)

    def restart(self) -> None:
        """Mount a copy, as the same image brings the dead file system back while anything refers to it."""
        self.unmount()
        subprocess.run(["cp", "--sparse=always", self.image, f"{self.image}.copy"], check=True)
        os.replace(f"{self.image}.copy", self.image)
        self.mount()

    def fill(self, *, leaving: int = 0) -> None:
        assert self.path.is_mount()
        with open(self._filler, "ab", buffering=0) as filler:
            for size in (16 << 20, 1 << 20, 4096):
                try:
                    while True:
                        os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, size)
                except OSError as error:
                    assert error.errno == errno.ENOSPC
            filler.truncate(max(0, os.fstat(filler.fileno()).st_size - leaving))
            os.fsync(filler.fileno())

    def make_room(self) -> None:
        self._filler.unlink(missing_ok=True)

    def cut_power(self) -> None:
        """From now on nothing reaches the disk, not even what the kernel has cached."""
        assert self.path.is_mount()
        folder = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.ioctl(folder, _SHUT_DOWN, struct.pack("I", _WITHOUT_FLUSHING))
        finally:
            os.close(folder)


@contextmanager
def small_disk(folder: Path, megabytes: int = 400) -> Iterator[SmallDisk]:
    if os.geteuid():
        pytest.skip("mounting a file system needs root")
    disk = SmallDisk(folder)
    disk.path.mkdir()
    subprocess.run(
        ["mke2fs", "-q", "-t", "ext4", "-b4096", "-m0", disk.image, f"{megabytes}M"],
        check=True,
        capture_output=True,
    )
    try:
        disk.mount()
        yield disk
    finally:
        if disk.path.is_mount():
            disk.unmount()
        disk.image.unlink()
