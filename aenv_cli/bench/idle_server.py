"""A FUSE server that does no work: the most that any server in Python could do on this host.

Its process takes a folder and a size, prints the path of its file, and ends with its input.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_cli.errors import AenvError
from aenv_cli.runtime.storage import fuse
from aenv_cli.runtime.storage.devices import Vacancy


class _IdleServer(fuse.FuseServer):
    def _serve(self) -> None:
        """One thread, which answers a read with whatever its buffer holds."""
        request, reply = fuse.aligned_buffer(fuse.WRITE_DATA), fuse.aligned_buffer(fuse.REPLY.size)
        while True:
            os.readv(self._fd, (request,))
            length, opcode, unique, inode = fuse.REQUEST.unpack_from(request)
            if opcode == fuse.READ:
                self._reply(reply, fuse.TRANSFER.unpack_from(request, fuse.REQUEST.size)[1], 0, unique)
            else:
                self._answer(opcode, unique, inode, request[:length], reply)


@contextmanager
def idle_server(folder: Path, size: int) -> Iterator[Path]:
    argv = [sys.executable, "-m", __name__, str(folder), str(size)]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        if not (path := server.stdout.readline().rstrip("\n")):
            raise AenvError("the baseline's FUSE server did not start")
        yield Path(path)


if __name__ == "__main__":
    _server = _IdleServer(Path(sys.argv[1]), on_unmounted=lambda: None)
    try:
        print(_server.add(Vacancy(int(sys.argv[2]), is_mapped=False)), flush=True)
        sys.stdin.read()
    finally:
        _server.close()
