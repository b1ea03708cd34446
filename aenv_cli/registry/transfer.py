"""Work on many layers at once that stops together, and downloads that resume."""

import hashlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO, Self, TypeVar

from aenv_cli.errors import CorruptData, RemoteError
from aenv_cli.overlaybd.source import file_errors
from aenv_cli.registry.progress import Progress, Step, no_progress
from aenv_cli.registry.remote import Stream
from aenv_cli.registry.retry import TRANSFER_PATIENCE_SECONDS, Backoff

T = TypeVar("T")
R = TypeVar("R")

PARALLEL_LAYERS = 4
PARALLEL_REQUESTS = 16
CHUNK_BYTES = 2**20
_REPORT_SECONDS = 0.05


class Transfer:
    """The first failure, in any thread, stops all the others and is the one that comes out."""

    def __init__(self, progress: Progress = no_progress) -> None:
        self._progress = progress
        self._failures: list[BaseException] = []
        self._failed = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.check()

    def check(self) -> None:
        if self._failures:
            raise self._failures[0]

    def sleep(self, seconds: float) -> None:
        self._failed.wait(seconds)
        self.check()

    def report(self, subject: str, action: str, done: int = 0, total: int | None = None) -> None:
        with self._watched():
            self._progress(Step(subject, action, done, total))

    def counter(self, subject: str, action: str, total: int | None = None) -> Callable[[int], None]:
        """Begin a bar, and return the function that adds bytes to it."""
        done, due = 0, 0.0

        def add(count: int) -> None:
            nonlocal done, due
            self.check()
            done += count
            if done == total or time.monotonic() >= due:
                due = time.monotonic() + _REPORT_SECONDS
                self.report(subject, action, done, total)

        add(0)
        return add

    @contextmanager
    def running(self, work: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[Iterator[R]]:
        """Start `work` on each item, and yield the results in order. No thread outlives the block."""

        def task(item: T) -> R:
            with self._watched():
                return work(item)

        with ThreadPoolExecutor(workers, thread_name_prefix="transfer") as pool, self._watched():
            yield pool.map(task, items)

    def map(self, work: Callable[[T], R], items: Iterable[T], workers: int = PARALLEL_REQUESTS) -> list[R]:
        with self.running(work, items, workers) as results:
            return list(results)

    def download(
        self,
        stream: Stream,
        digest: str,
        size: int,
        file: BinaryIO,
        on_bytes: Callable[[int], None] = lambda count: None,
        *,
        patience: float = TRANSFER_PATIENCE_SECONDS,
    ) -> str:
        """Write a blob to `file`, going on from where a reply broke off. Returns the digest of what came."""
        checksum, done = hashlib.sha256(), 0
        backoff = Backoff(patience, self.sleep)
        while done < size:
            before = done
            try:
                with closing(stream(digest, done, size)) as chunks, file_errors(f"save {digest}"):
                    for chunk in chunks:
                        file.write(chunk)
                        checksum.update(chunk)
                        done += len(chunk)
                        backoff.reset()
                        on_bytes(len(chunk))
                    file.flush()
            except RemoteError as error:
                backoff.wait(error)
            else:
                if done == before:
                    break
        return f"sha256:{checksum.hexdigest()}"

    @contextmanager
    def _watched(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except BaseException as error:
            self._failures.append(error)
            self._failed.set()
            self.check()


def verify_digest(found: str, expected: str, source: str) -> None:
    if found != expected:
        hint = "the copy there is damaged: push or export it again"
        raise CorruptData(f"blob {expected} of {source} does not match its digest", hint=hint)


def short(name: str) -> str:
    """Abbreviate a digest, a layer's ID or a path for a progress bar."""
    return name.rpartition("/")[2].removeprefix("sha256:").replace("-", "")[:12]


def scratch_file(folder: Path | None) -> BinaryIO:
    """Open a file without a name, which not even `kill -9` leaves behind."""
    with file_errors(f"make a temporary file in {folder or tempfile.gettempdir()}"):
        return tempfile.TemporaryFile(dir=folder, prefix=".")


def path_of(file: BinaryIO) -> Path:
    """Name an open file, for code that takes a path."""
    with file_errors("write a temporary file"):
        file.flush()
    return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
