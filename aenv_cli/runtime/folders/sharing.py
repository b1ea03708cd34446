"""Serving a machine's folders on the node's event loop, through its sessions and its captures."""

import asyncio
import struct
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from aenv_cli.errors import AenvError, Busy
from aenv_cli.runtime.agent import Agent
from aenv_cli.runtime.agent.errors import nonsense
from aenv_cli.runtime.agent.folders import SLOTS, FolderChannel
from aenv_cli.runtime.folders.fuse import Request
from aenv_cli.runtime.folders.operations import CHANGES
from aenv_cli.runtime.folders.server import FileServer
from aenv_cli.runtime.folders.shares import Share, guest_mounts
from aenv_cli.runtime.tasks import in_background, step

T = TypeVar("T")

# How long a capture waits for the host's disk, and then for a guest that may hang.
SETTLE_SECONDS = 30
_RECONNECT_SECONDS = 1


class SharedFolders:
    """`connect` makes a new session with the guest, and passes it to `serve`."""

    def __init__(
        self, shares: Iterable[Share], machine_folder: Path, connect: Callable[[], Awaitable[object]]
    ) -> None:
        self.shares = sorted(shares, key=lambda share: share.target)
        self._machine_folder = machine_folder
        self._connect = connect
        # Threads of its own, so that a folder that hangs holds up no other sandbox.
        self._threads = ThreadPoolExecutor(SLOTS, "folder")
        self._server: FileServer | None = None
        self._files = [False] * len(self.shares)
        # The empty ones that are to get the image's files.
        self.unseeded: list[Share] = []
        self._channel: FolderChannel | None = None
        self._keeper: asyncio.Task[object] | None = None
        self._tasks: set[asyncio.Task[object]] = set()
        self._changes: set[asyncio.Task[object]] = set()
        self._has_unconfirmed_changes = False
        self._may_change = asyncio.Event()
        self._may_change.set()
        self._closed = False

    async def check(self) -> None:
        """Before a launch. An adopted machine has its mounts already, whatever became of the sources."""
        self._files = await self._in_thread(lambda: [share.is_file() for share in self.shares])
        with step("look into a folder volume"):
            self.unseeded = await self._in_thread(lambda: [one for one in self.shares if one.needs_seed()])

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._threads.submit(work))

    async def watch(self) -> None:
        """From now on, have `changed` name a path that the guest uses after another has changed it."""
        assert self._server
        await self._in_thread(self._server.watch)

    @property
    def changed(self) -> str:
        return self._server.changed if self._server else ""

    async def serve(self, agent: Agent) -> None:
        """Have the guest mount what it lacks and unmount the rest, and answer it from now on."""
        with step("keep a journal for the shared folders"):
            self._server = self._server or FileServer(self.shares, self._machine_folder)
        self._cancel_requests()
        self._channel = agent.folder_channel(self._take)
        await self._channel.mount(guest_mounts(self.shares, self._files))
        self.stay_connected()

    def stay_connected(self) -> None:
        """A guest that waits for a file needs a session, even if nobody else calls it."""
        if not (self._keeper or self._closed):
            self._keeper = in_background(self._keep_connected(), "serve the shared folders")

    async def _keep_connected(self) -> None:
        while True:
            with suppress(AenvError):
                await self._connect()
                if self._channel:
                    await self._channel.wait_closed()
            await asyncio.sleep(_RECONNECT_SECONDS)

    def _take(self, channel: FolderChannel, slot: int, message: bytes) -> None:
        assert self._server
        try:
            request = Request.decode(message)
        except (ValueError, struct.error):
            raise nonsense("a request for a file that cannot be read") from None
        task = in_background(self._answer(self._server, channel, slot, request), "serve a shared folder")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, server: FileServer, channel: FolderChannel, slot: int, request: Request) -> None:
        if request.opcode in CHANGES:
            while not (self._may_change.is_set() or server.has_begun(slot, request)):
                await self._may_change.wait()
            task = asyncio.current_task()
            assert task
            self._changes.add(task)
            task.add_done_callback(self._changes.discard)
            self._has_unconfirmed_changes = True
        answer = await self._in_thread(lambda: server.answer(slot, request))
        await channel.answer(slot, answer)

    async def hold(self) -> None:
        """Until `release`, let the guest know of every change that it has made, and make no other.

        A snapshot then holds no request that was carried out, so whatever is restored may send its own again.
        """
        await self._connect()
        self._may_change.clear()
        await asyncio.sleep(0)  # Requests that have just arrived get to the gate.
        if self._changes and (await asyncio.wait(self._changes, timeout=SETTLE_SECONDS))[1]:
            raise Busy(
                f"a write to a shared folder has waited for the host's disk for {SETTLE_SECONDS} s",
                hint="try again once that disk answers",
            )
        if self._channel and self._has_unconfirmed_changes:
            with suppress(TimeoutError):  # A guest that hangs can still be paused.
                await asyncio.wait_for(self._channel.confirm(), SETTLE_SECONDS)
                self._has_unconfirmed_changes = False

    def release(self) -> None:
        self._may_change.set()

    def _cancel_requests(self) -> None:
        for task in self._tasks:
            task.cancel()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._keeper:
            self._keeper.cancel()
        self._cancel_requests()
        if self._server:
            self._threads.submit(self._server.close)
        self._threads.shutdown(wait=False)
