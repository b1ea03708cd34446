"""The same API for asyncio. Each call awaits the coroutine behind its blocking twin; see `driver`."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager, closing, suppress
from datetime import datetime
from os import PathLike
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar

from aenv_cli.client.asyncio_driver import ASYNCIO, start_task
from aenv_cli.client.builds import Builds
from aenv_cli.client.cancelling import Scope, current_scope
from aenv_cli.client.client import Client
from aenv_cli.client.driver import awaitable, current_driver
from aenv_cli.client.files import Files
from aenv_cli.client.history import Event, Events
from aenv_cli.client.main_process import OutputLine
from aenv_cli.client.models import LogLine, SandboxInfo
from aenv_cli.client.networks import Networks
from aenv_cli.client.nodes import Nodes
from aenv_cli.client.process import Process
from aenv_cli.client.projects import Keys, Projects
from aenv_cli.client.results import Output
from aenv_cli.client.sandbox import Sandbox, Sandboxes
from aenv_cli.client.secrets import Secrets
from aenv_cli.client.sessions import Session
from aenv_cli.client.volumes import Volumes
from aenv_cli.errors import AenvError

P = ParamSpec("P")
T = TypeVar("T")
Line = TypeVar("Line", covariant=True)
Blocking = TypeVar("Blocking")
Owned = TypeVar("Owned", bound=AbstractAsyncContextManager[Any])

# Unused, since calls have no limit. Programs may import it.
CALL_LIMIT = 4096
_CLEAN_UP_SECONDS = 30
# They remove what cancelled calls have made, and a client that closes waits for them.
_clean_ups: set[asyncio.Task[None]] = set()


async def _run(
    call: Callable[[], Awaitable[T]], discard: Callable[[T], Awaitable[object]] | None = None
) -> T:
    """Run a call in a task of its own, so that cancelling its caller only hangs up on its streams.

    The node may have acted by then, and only the answer tells. `discard` gets a result that comes too late.
    """
    scope = Scope()

    async def run() -> T:
        current_driver.set(ASYNCIO)
        current_scope.set(scope)
        return await call()

    task = start_task(run())
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        scope.cancel()
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Nobody is left to be told.
        if discard:
            _clean_up(task, discard)
        raise
    return task.result()


def _clean_up(task: asyncio.Task[T], discard: Callable[[T], Awaitable[object]]) -> None:
    async def run() -> None:
        with suppress(AenvError, RuntimeError):  # The client may be closed by now.
            await discard(await task)

    cleaning = asyncio.create_task(run())
    _clean_ups.add(cleaning)
    cleaning.add_done_callback(_clean_ups.discard)


async def _each(read: Callable[[], T | None]) -> AsyncIterator[T]:
    while (item := await _run(awaitable(read))) is not None:
        yield item


class _Reader(Protocol[Line]):
    def read(self) -> Line | None: ...
    def close(self) -> None: ...


async def _lines(opening: Callable[[], Awaitable[_Reader[T]]]) -> AsyncIterator[T]:
    async def discard(reader: _Reader[T]) -> None:
        reader.close()

    with closing(await _run(opening, discard)) as reader:
        async for line in _each(reader.read):
            yield line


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


class _Done:
    """The result of a call that has done its work, and may be awaited or not."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


def _awaitable(
    method: Callable[Concatenate[Blocking, P], T],
) -> Callable[Concatenate[_Twin[Blocking], P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: _Twin[Blocking], /, *args: P.args, **options: P.kwargs) -> T:
        return await _run(lambda: awaitable(method)(self.blocking, *args, **options))

    return call


def _making(
    method: Callable[Concatenate[Blocking, P], Any], wrap: Callable[[Any], Owned]
) -> Callable[Concatenate[_Twin[Blocking], P], _Pending[Owned]]:
    """For a method whose result is a context manager, and must not be dropped."""

    @functools.wraps(method)
    def call(self: _Twin[Blocking], /, *args: P.args, **options: P.kwargs) -> _Pending[Owned]:
        async def make() -> Owned:
            return wrap(await awaitable(method)(self.blocking, *args, **options))

        return _Pending(_run(make, discard=lambda made: made.__aexit__(None, None, None)))

    return call


class AsyncProcess(_Twin[Process]):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> AsyncIterator[Output]:
        return _each(self.blocking.read)

    @property
    def pid(self) -> int:
        return self.blocking.pid

    @property
    def sandbox_id(self) -> str:
        return self.blocking.sandbox_id

    @property
    def id(self) -> str:
        return self.blocking.id

    @property
    def has_terminal(self) -> bool:
        return self.blocking.has_terminal

    @property
    def offset(self) -> int:
        return self.blocking.offset

    @property
    def lost(self) -> int:
        return self.blocking.lost

    def close(self) -> Awaitable[None]:
        """Hang up at once. The result may be awaited, and need not be."""
        self.blocking.close()
        return _Done()

    read = _awaitable(Process.read)
    wait = _awaitable(Process.wait)
    write = _awaitable(Process.write)
    feed = _awaitable(Process.feed)
    signal = _awaitable(Process.signal)
    resize = _awaitable(Process.resize)


class AsyncSession(_Twin[Session]):
    """As a context manager it closes the shell at the end."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await _run(awaitable(self.blocking.__exit__), discard=lambda _: _Done())

    @property
    def name(self) -> str:
        return self.blocking.name

    run = _awaitable(Session.run)
    spawn = _making(Session.spawn, AsyncProcess)
    close = _awaitable(Session.close)


class AsyncEvents(_Twin[Events]):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> AsyncIterator[Event]:
        return _each(self.blocking.read)

    def close(self) -> Awaitable[None]:
        """Hang up at once. The result may be awaited, and need not be."""
        self.blocking.close()
        return _Done()

    read = _awaitable(Events.read)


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


class AsyncSecrets(_Twin[Secrets]):
    create = _awaitable(Secrets.create)
    update = _awaitable(Secrets.update)
    list = _awaitable(Secrets.list)
    remove = _awaitable(Secrets.remove)


class AsyncKeys(_Twin[Keys]):
    create = _awaitable(Keys.create)
    list = _awaitable(Keys.list)
    remove = _awaitable(Keys.remove)


class AsyncProjects(_Twin[Projects]):
    list = _awaitable(Projects.list)
    set = _awaitable(Projects.set)
    remove = _awaitable(Projects.remove)
    share = _awaitable(Projects.share)
    unshare = _awaitable(Projects.unshare)
    shared = _awaitable(Projects.shared)


class AsyncNodes(_Twin[Nodes]):
    list = _awaitable(Nodes.list)
    drain = _awaitable(Nodes.drain)
    uncordon = _awaitable(Nodes.uncordon)
    remove = _awaitable(Nodes.remove)


class AsyncVolumes(_Twin[Volumes]):
    create = _awaitable(Volumes.create)
    get = _awaitable(Volumes.get)
    list = _awaitable(Volumes.list)
    remove = _awaitable(Volumes.remove)
    prune = _awaitable(Volumes.prune)
    push = _awaitable(Volumes.push)


class AsyncNetworks(_Twin[Networks]):
    create = _awaitable(Networks.create)
    list = _awaitable(Networks.list)
    get = _awaitable(Networks.get)
    remove = _awaitable(Networks.remove)
    connect = _awaitable(Networks.connect)
    disconnect = _awaitable(Networks.disconnect)
    pause = _awaitable(Networks.pause)
    resume = _awaitable(Networks.resume)
    snapshot = _awaitable(Networks.snapshot)
    fork = _awaitable(Networks.fork)
    start = _awaitable(Networks.start)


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
        await _run(awaitable(self.blocking.__exit__), discard=lambda _: _Done())

    @property
    def reference(self) -> str:
        return self.blocking.reference

    @property
    def id(self) -> str:
        return self.blocking.id

    @property
    def info(self) -> SandboxInfo:
        return self.blocking.info

    @property
    def files(self) -> AsyncFiles:
        return AsyncFiles(self.blocking.files)

    def session(self, name: str = "default", *, user: str = "") -> AsyncSession:
        """Return a handle on a named shell, which keeps its folder and variables from step to step."""
        return AsyncSession(self.blocking.session(name, user=user))

    def logs(self, *, follow: bool = False) -> AsyncIterator[LogLine]:
        """Yield what happened to it, and its console. With `follow`, go on until it is removed."""
        return _lines(functools.partial(awaitable(self.blocking._open_logs), follow))

    def output(
        self, *, follow: bool = False, tail: int | None = None, since: datetime | None = None
    ) -> AsyncIterator[OutputLine]:
        """Yield the lines that the main process has written. With `follow`, go on until it ends."""
        return _lines(functools.partial(awaitable(self.blocking._open_output), follow, tail, since))

    refresh = _awaitable(Sandbox.refresh)
    exec = _awaitable(Sandbox.exec)
    spawn = _making(Sandbox.spawn, AsyncProcess)
    processes = _awaitable(Sandbox.processes)
    attach = _making(Sandbox.attach, AsyncProcess)
    shell = _making(Sandbox.shell, AsyncProcess)
    sessions = _awaitable(Sandbox.sessions)
    pause = _awaitable(Sandbox.pause)
    resume = _awaitable(Sandbox.resume)
    stop = _awaitable(Sandbox.stop)
    wait = _awaitable(Sandbox.wait)
    set_timeout = _awaitable(Sandbox.set_timeout)
    extension_params = _awaitable(Sandbox.extension_params)
    patch_extension_params = _awaitable(Sandbox.patch_extension_params)
    snapshot = _awaitable(Sandbox.snapshot)
    rollback = _awaitable(Sandbox.rollback)
    diff = _awaitable(Sandbox.diff)
    history = _awaitable(Sandbox.history)
    egress = _awaitable(Sandbox.egress)
    patch = _awaitable(Sandbox.patch)
    grade = _awaitable(Sandbox.grade)
    fork = _making(Sandbox.fork, AsyncSandboxes.of)
    remove = _awaitable(Sandbox.remove)


class AsyncClient(_Twin[Client]):
    """Takes the arguments of `Client`. A `progress` callback is called from another thread."""

    def __init__(
        self, url: str | None = None, *, api_key: str | None = None, home: str | PathLike[str] | None = None
    ) -> None:
        super().__init__(Client(url, api_key=api_key, home=home))
        self.connection = self.blocking.connection
        self.nodes = AsyncNodes(self.blocking.nodes)
        self.builds = AsyncBuilds(self.blocking.builds)
        self.secrets = AsyncSecrets(self.blocking.secrets)
        self.keys = AsyncKeys(self.blocking.keys)
        self.projects = AsyncProjects(self.blocking.projects)

    @property
    def volumes(self) -> AsyncVolumes:
        return AsyncVolumes(self.blocking.volumes)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Hang up on open streams, once what cancelled calls have made is removed."""
        loop = asyncio.get_running_loop()
        try:
            if cleaning := [task for task in list(_clean_ups) if task.get_loop() is loop]:
                await asyncio.wait(cleaning, timeout=_CLEAN_UP_SECONDS)
        finally:
            self.blocking.close()
            await ASYNCIO.close(self.connection.endpoint)

    @property
    def networks(self) -> AsyncNetworks:
        return AsyncNetworks(self.blocking.networks)

    async def sandbox(self, reference: str) -> AsyncSandbox:
        """Find a sandbox by name, ID or prefix."""
        sandbox = AsyncSandbox(self.blocking.sandbox(reference))
        await sandbox.refresh()
        return sandbox

    status = _awaitable(Client.status)
    start = _making(Client.start, AsyncSandbox)
    sandboxes = _awaitable(Client.sandboxes)
    pull = _awaitable(Client.pull)
    push = _awaitable(Client.push)
    snapshot = _awaitable(Client.snapshot)
    snapshots = _awaitable(Client.snapshots)
    remove_snapshot = _awaitable(Client.remove_snapshot)
    stored_snapshots = _awaitable(Client.stored_snapshots)
    purge = _awaitable(Client.purge)
    diff = _awaitable(Client.diff)
    patch = _awaitable(Client.patch)
    inspect = _awaitable(Client.inspect)
    history = _awaitable(Client.history)
    clear_history = _awaitable(Client.clear_history)
    events = _making(Client.events, AsyncEvents)
    stats = _awaitable(Client.stats)
    disk_usage = _awaitable(Client.disk_usage)
    collect = _awaitable(Client.collect)
    fsck = _awaitable(Client.fsck)
    collect_store = _awaitable(Client.collect_store)
    login = _awaitable(Client.login)
    logout = _awaitable(Client.logout)
