"""Running one job in a worker process, which is trusted with nothing but its scratch folder."""

import fcntl
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from aenv_cli.errors import AenvError, error_class
from aenv_cli.registry.convert.limits import STALL_SECONDS

_JOB_FILE = "job.json"
_PIPE_BYTES = 1 << 20
_WORKER = [sys.executable, "-P", "-m", "aenv_cli.registry.convert.worker", _JOB_FILE]


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    # The dot tells a starting node to delete what a killed one left.
    with tempfile.TemporaryDirectory(prefix=".convert-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def run_worker(scratch: Path, job: Mapping[str, object], stdin: Iterable[bytes] = ()) -> Any:
    """Return the job's result, or raise its error."""
    (scratch / _JOB_FILE).write_text(json.dumps(job))
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
        worker = stack.enter_context(
            subprocess.Popen(
                _WORKER,
                bufsize=0,
                cwd=scratch,
                env=_environment(),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        )
        stack.callback(_kill, worker)
        try:
            _feed(worker, stdin)
            output, _ = worker.communicate(timeout=STALL_SECONDS)
        except subprocess.TimeoutExpired as error:
            raise AenvError(f"its worker process made no progress for {STALL_SECONDS} s") from error
        if worker.returncode:
            log.seek(0)
            raise _crash(worker.returncode, log.read())
    reply = json.loads(output)
    if "error" in reply:
        raise error_class(reply["error"])(reply["message"], hint=reply["hint"])
    return reply["result"]


def _environment() -> dict[str, str]:
    """The node's own environment holds credentials."""
    kept = {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ}
    return kept | {
        "PATH": os.pathsep.join((os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin")),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry),
        "PYTHONUTF8": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def _feed(worker: "subprocess.Popen[bytes]", chunks: Iterable[bytes]) -> None:
    assert worker.stdin
    fd = worker.stdin.fileno()
    os.set_blocking(fd, False)
    with suppress(PermissionError):
        fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    writable = select.poll()
    writable.register(fd, select.POLLOUT)
    for chunk in chunks:
        rest = memoryview(chunk)
        while rest:
            if not writable.poll(STALL_SECONDS * 1000):
                raise subprocess.TimeoutExpired(_WORKER, STALL_SECONDS)
            try:
                rest = rest[os.write(fd, rest) :]
            except BrokenPipeError:
                # The worker's reply or its exit status says why.
                return


def _kill(worker: "subprocess.Popen[bytes]") -> None:
    if worker.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)


def _crash(status: int, log: bytes) -> AenvError:
    last_words = log.decode(errors="replace").strip().rpartition("\n")[2][:200]
    cause = signal.strsignal(-status) if status < 0 else last_words or f"exit status {status}"
    return AenvError(f"its worker process died: {cause}", hint="check the host's free memory, and try again")
