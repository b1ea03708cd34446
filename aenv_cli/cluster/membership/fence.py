"""The node's permit to run sandboxes, and the watchdog process that enforces it."""

import contextlib
import fcntl
import os
import subprocess
import sys

from aenv_cli.architectures import HOST
from aenv_cli.cluster.membership import watchdog
from aenv_cli.config import Home
from aenv_cli.errors import Busy
from aenv_cli.runtime.machine.services import machines_folder
from aenv_cli.runtime.vmm.process import VMM_LOG


class Fence:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._permit = home.run / "permit"
        self._until = self._since = 0.0
        self._watchdog: subprocess.Popen[bytes] | None = None

    @property
    def is_open(self) -> bool:
        return watchdog.clock() < self._until

    def has_been_open(self, seconds: float) -> bool:
        return self.is_open and watchdog.clock() - self._since >= seconds

    def check(self) -> None:
        if not self.is_open:
            raise Busy(
                "this node is cut off from etcd, and its sandboxes stand still until it is back",
                hint="try again in a moment",
                cause="node_unreachable",
            )

    def permit(self, until: float) -> None:
        """Let the VMMs run until a time of `watchdog.clock`."""
        if not self.is_open:
            self._since = watchdog.clock()
        self._write(until)
        self._until = until
        self.guard()

    def _write(self, until: float) -> None:
        """In place and at one length, so that a full disk cannot fence a node whose lease lives."""
        with open(os.open(self._permit, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as permit:
            permit.write(f"{until:020.3f} {os.getpid():10}".encode())

    def guard(self) -> None:
        """Start a watchdog unless one runs, which may be an earlier node's."""
        if self._watchdog and self._watchdog.poll() is None:
            return
        if not self._permit.exists():
            self._write(self._until)
        with open(self._home.run / "watchdog.lock", "w") as lock, contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._watchdog = subprocess.Popen(
                [
                    sys.executable,
                    "-IS",
                    watchdog.__file__,
                    self._permit,
                    machines_folder(self._home),
                    VMM_LOG,
                    str(HOST.traits.tgkill),
                ],
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )

    def dismiss(self) -> None:
        """End the watchdog. Only for a node that leaves no VMM behind."""
        self._until = 0.0
        self._write(self._until)  # The file stays, for a start on a full disk.
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.wait()
