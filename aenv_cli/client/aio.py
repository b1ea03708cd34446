"""The same API for asyncio. Each call runs its blocking twin in a thread, and hangs up if it is cancelled."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, suppress
from os import PathLike
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from aenv_cli.client.builds import Builds
from aenv_cli.client.cancelling import Scope, current_scope
from aenv_cli.client.client import Client
from aenv_cli.client.files import Files
from aenv_cli.client.models import LogLine, Output, SandboxInfo
from aenv_cli.client.process import Process
from aenv_cli.client.sandbox import Sandbox, Sandboxes
from aenv_cli.errors import AenvError

P = ParamSpec("P")
T = TypeVar("T")
Blocking = TypeVar("Blocking")
Owned = TypeVar("Owned", bound=AbstractAsyncContextManager[Any])

# Threads are made as they are needed. One that waits for a command costs only its stack.
CALL_LIMIT = 4096
_threads = ThreadPoolExecutor(CALL_LIMIT, "aenv")


async def _in_thread(work: Callable[[], T], discard: Callable[[T], object] = lambda _: None) -> T:
    """`discard` gets a result that arrives after its caller was cancelled."""
    scope = Scope()

    def run() -> T:
        current_scope.set(scope)
        return work()

    def clean_up(done: Future[T]) -> None:
        if not done.cancelled() and not done.exception():
            with suppress(AenvError, RuntimeError):  # The client may be closed by now.
                discard(done.result())

    future = _threads.submit(run)
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        scope.cancel()
        _threads.submit(future.add_done_callback, clean_up)
        raise


async def _each(items: Iterator[T]) -> AsyncIterator[T]:
    while (item := await _in_thread(lambda: next(items, None))) is not None:
        yield item


class _Twin(Generic[Blocking]):
    def __init__(self, blocking: Blocking) -> None:
        self.blocking = blocking

    def __repr__(self) -> str:
        return f"<async {self.blocking!r}>"


class _Pending(Coroutine[Any, Any, Owned]):
    """Something being made. Await it, or enter it with `async with`."""

    def __init__(self, making: Coroutine[Any, Any, Owned]) -> None:
        self._making = making

    def __await__(self) -> Generator[Any, None, Owned]:
        return self._making.__await__()

    def send(self, value: Any) -> Any:
        return self._making.send(value)

    def throw(self, *error: Any) -> Any:
        return self._making.throw(*error)

    def close(self) -> None:
        self._making.close()

    async def __aenter__(self) -> Owned:
        self._made = await self._making
        return self._made

    async def __aexit__(self, *_: object) -> None:
        await self._made.__aexit__(None, None, None)


def _awaitable(
    method: Callable[Concatenate[Blocking, P], T],
) -> Callable[Concatenate[_Twin[Blocking], P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: _Twin[Blocking], /, *args: P.args, **options: P.kwargs) -> T:
        return await _in_thread(lambda: method(self.blocking, *args, **options))

    return call


def _making(
    method: Callable[Concatenate[Blocking, P], Any], wrap: Callable[[Any], Owned]
) -> Callable[Concatenate[_Twin[Blocking], P], _Pending[Owned]]:
    """For a method whose result is a context manager, and must not be dropped."""

    @functools.wraps(method)
    def call(self: _Twin[Blocking], /, *args: P.args, **options: P.kwargs) -> _Pending[Owned]:
        async def make() -> Owned:
            work = functools.partial(method, self.blocking, *args, **options)
            return wrap(await _in_thread(work, discard=lambda made: made.__exit__()))

        return _Pending(make())

    return call


class AsyncProcess(_Twin[Process]):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> AsyncIterator[Output]:
        return _each(iter(self.blocking))

    @property
    def pid(self) -> int:
        return self.blocking.pid

    def close(self) -> None:
        self.blocking.close()

    wait = _awaitable(Process.wait)
    write = _awaitable(Process.write)
    feed = _awaitable(Process.feed)
    signal = _awaitable(Process.signal)
    resize = _awaitable(Process.resize)


class AsyncFiles(_Twin[Files]):
    read = _awaitable(Files.read)
    read_text = _awaitable(Files.read_text)
    write = _awaitable(Files.write)
    listdir = _awaitable(Files.listdir)
    upload = _awaitable(Files.upload)
    download = _awaitable(Files.download)


class AsyncBuilds(_Twin[Builds]):
    start = _awaitable(Builds.start)
    start_pull = _awaitable(Builds.start_pull)
    wait = _awaitable(Builds.wait)
    cancel = _awaitable(Builds.cancel)


class AsyncSandboxes(list["AsyncSandbox"]):
    """As a context manager it removes, at the end, those that are still in the list."""

    @classmethod
    def of(cls, sandboxes: Sandboxes) -> "AsyncSandboxes":
        return cls(map(AsyncSandbox, sandboxes))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(sandbox.__aexit__() for sandbox in self))


class AsyncSandbox(_Twin[Sandbox]):
    """As a context manager it removes the sandbox at the end."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(_in_thread(self.blocking.__exit__))

    @property
    def id(self) -> str:
        return self.blocking.id

    @property
    def info(self) -> SandboxInfo:
        return self.blocking.info

    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(self.blocking.files)

    def logs(self, *, follow: bool = False) -> AsyncIterator[LogLine]:
        return _each(self.blocking.logs(follow=follow))

    refresh = _awaitable(Sandbox.refresh)
    exec = _awaitable(Sandbox.exec)
    spawn = _making(Sandbox.spawn, AsyncProcess)
    shell = _making(Sandbox.shell, AsyncProcess)
    pause = _awaitable(Sandbox.pause)
    resume = _awaitable(Sandbox.resume)
    set_timeout = _awaitable(Sandbox.set_timeout)
    snapshot = _awaitable(Sandbox.snapshot)
    rollback = _awaitable(Sandbox.rollback)
    diff = _awaitable(Sandbox.diff)
    fork = _making(Sandbox.fork, AsyncSandboxes.of)
    remove = _awaitable(Sandbox.remove)


class AsyncClient(_Twin[Client]):
    """Takes the arguments of `Client`. A `progress` callback is called from another thread."""

    def __init__(
        self, url: str | None = None, *, api_key: str | None = None, home: str | PathLike[str] | None = None
    ) -> None:
        super().__init__(Client(url, api_key=api_key, home=home))
        self.builds = AsyncBuilds(self.blocking.builds)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def sandbox(self, reference: str) -> AsyncSandbox:
        """Find a sandbox by name, ID or prefix."""
        sandbox = AsyncSandbox(self.blocking.sandbox(reference))
        await sandbox.refresh()
        return sandbox

    close = _awaitable(Client.close)
    status = _awaitable(Client.status)
    start = _making(Client.start, AsyncSandbox)
    sandboxes = _awaitable(Client.sandboxes)
    pull = _awaitable(Client.pull)
    push = _awaitable(Client.push)
    snapshot = _awaitable(Client.snapshot)
    snapshots = _awaitable(Client.snapshots)
    remove_snapshot = _awaitable(Client.remove_snapshot)
    diff = _awaitable(Client.diff)
    inspect = _awaitable(Client.inspect)
    stats = _awaitable(Client.stats)
    disk_usage = _awaitable(Client.disk_usage)
    collect = _awaitable(Client.collect)
    fsck = _awaitable(Client.fsck)
    collect_store = _awaitable(Client.collect_store)
    login = _awaitable(Client.login)
    logout = _awaitable(Client.logout)
