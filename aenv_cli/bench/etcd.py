"""A member of etcd on scratch data: the only one, unless it is given others."""

import shutil
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from aenv_cli.errors import AenvError, MissingDependency

_START_SECONDS = 60


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    return port


class ScratchEtcd:
    def __init__(
        self, folder: Path, *, host: str = "127.0.0.1", scheme: str = "http", options: Sequence[str] = ()
    ) -> None:
        program = shutil.which("etcd")
        if not program:
            raise MissingDependency("etcd is not installed", hint="`sudo apt-get install etcd-server`")
        folder.mkdir(parents=True, exist_ok=True)
        self.url, peer = f"{scheme}://{host}:{_free_port()}", f"http://127.0.0.1:{_free_port()}"
        self._name, self._peer = folder.name, peer
        self._members = [self]
        self._log, self._database = folder / "log", folder / "data/member/snap/db"
        self._argv = [
            *(program, f"--data-dir={folder / 'data'}", f"--name={self._name}"),
            *(f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}", *options),
        ]
        self._process: subprocess.Popen[bytes] | None = None

    def belong_to(self, members: Sequence[Self]) -> None:
        """Their folders' names must differ. Start them at once, since each waits for a quorum."""
        self._members = [*members]

    def start(self) -> None:
        peers = ",".join(f"{member._name}={member._peer}" for member in self._members)
        argv = [*self._argv, f"--initial-cluster={peers}"]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        deadline = time.monotonic() + _START_SECONDS
        while not any(words in self._log.read_bytes() for words in (b"serving client", b"serving insecure")):
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise AenvError(f"etcd did not start: {self._log.read_text().splitlines()[-1:]}")
            time.sleep(0.05)

    @property
    def is_running(self) -> bool:
        return self._process is not None

    @property
    def database_bytes(self) -> int:
        return self._database.stat().st_blocks * 512

    def send_signal(self, number: int) -> None:
        assert self._process
        self._process.send_signal(number)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
