"""Small tools for work that must not be dropped halfway or done twice."""

import asyncio
import contextvars
import ctypes
import errno
import functools
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

from aenv_cli.errors import AenvError, Busy, NoSpace
from aenv_cli.registry.progress import Progress, Step, no_progress
from aenv_cli.runtime.projects import OPERATOR, Caller, acting_as

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger(__name__)
# The event loop holds its tasks only weakly.
_running: set["asyncio.Task[Any]"] = set()
_transfers = ThreadPoolExecutor(64, "transfer")
_QUIET_SECONDS = 1
# A request takes several turns of the loop, and waits this long in each.
_TURN_SECONDS = 0.0005


def start_task(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    task = asyncio.create_task(work)
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


def _log_failure(task: "asyncio.Task[Any]", what: str = "finish work whose caller has gone") -> None:
    def report(_: object) -> None:
        if not task.cancelled() and (error := task.exception()):
            log.error("cannot %s: %s", what, error, exc_info=None if isinstance(error, AenvError) else error)

    task.add_done_callback(report)


async def _outcome(task: "asyncio.Task[T]") -> T:
    """Like `asyncio.shield`, which leaves a failure that comes after a cancellation to asyncio's own log."""
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        _log_failure(task)
        raise
    return task.result()


def in_background(
    work: Coroutine[Any, Any, object], what: str, *, caller: Caller = OPERATOR
) -> "asyncio.Task[object]":
    """Run `work` and log its failure. Without `caller` it is the node's own, whoever has set it off."""
    with acting_as(caller):
        task = start_task(work)
    _log_failure(task, what)
    return task


def uninterruptible(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Let the work finish even if its caller hangs up."""

    @functools.wraps(function)
    async def shielded(*args: P.args, **kwargs: P.kwargs) -> T:
        return await _outcome(start_task(function(*args, **kwargs)))

    return shielded


async def to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """Put a cancellation off until `work` has ended, so that the caller never cleans up under it."""
    task = start_task(work)
    try:
        return await _outcome(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise


async def in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """Yield the items of a long job on the event loop, and let requests in between."""
    since = time.monotonic()
    for item in items:
        if time.monotonic() - since > _TURN_SECONDS:
            await asyncio.sleep(0)
            since = time.monotonic()
        yield item


class SharedWork(Generic[T]):
    """Callers who ask for the same thing at once wait for one piece of work. It ends if they all leave."""

    def __init__(self) -> None:
        self._work: dict[Hashable, tuple[asyncio.Task[T], list[Progress]]] = {}

    async def run(
        self,
        key: Hashable,
        start: Callable[[Progress], Coroutine[Any, Any, T]],
        progress: Progress = no_progress,
    ) -> T:
        if key not in self._work:
            audience: list[Progress] = []

            def tell_all(step: Step) -> None:
                for tell in list(audience):
                    tell(step)

            self._work[key] = (start_task(start(tell_all)), audience)
        task, waiting = self._work[key]
        waiting.append(progress)
        try:
            return await asyncio.shield(task)
        finally:
            waiting.remove(progress)
            if not waiting:
                del self._work[key]
                if task.cancel():
                    _log_failure(task)


class _Heap:
    """glibc's malloc keeps what a thread has freed, and a transfer frees tens of megabytes."""

    def __init__(self) -> None:
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._timer: asyncio.TimerHandle | None = None

    def trim_once_quiet(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._trim:
            self._timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, self._trim, 0)


_heap = _Heap()
_cleaning_up: set[asyncio.Future[Any]] = set()


async def in_thread(work: Callable[[Progress], T], progress: Progress = no_progress) -> T:
    """Run a blocking transfer. Cancelling stops it at its next step, and waits for it to clean up."""
    cancelled = threading.Event()

    def report(step: Step) -> None:
        if cancelled.is_set():
            raise AenvError("cancelled")
        progress(step)

    # A pool of their own, so that slow transfers never keep a pause waiting for a thread.
    future = asyncio.get_running_loop().run_in_executor(
        _transfers, contextvars.copy_context().run, work, report
    )
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        cancelled.set()
        _cleaning_up.add(future)
        with suppress(Exception):
            await future
        raise
    finally:
        _cleaning_up.discard(future)
        _heap.trim_once_quiet()


def abandon_cancelled_transfers() -> None:
    """For a node that stops: a transfer that waits for a store may never come to its next step."""
    for future in _cleaning_up:
        future.cancel()


@dataclass
class Tally:
    under_way: int = 0
    succeeded: int = 0
    failed: int = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        self.under_way += 1
        try:
            yield
            self.succeeded += 1
        except BaseException:
            self.failed += 1
            raise
        finally:
            self.under_way -= 1


@contextmanager
def step(what: str) -> Iterator[None]:
    """Turn the host's own failures into errors that name the step, such as "pause sandbox 1f3a"."""
    try:
        yield
    except OSError as error:
        message = f"cannot {what}: {error.strerror or error}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise NoSpace(message, hint="free some disk space, then try again") from error
        if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN):
            raise Busy(message, hint="pause or remove some sandboxes, then try again") from error
        raise AenvError(message, hint="run `aenv doctor`") from error
