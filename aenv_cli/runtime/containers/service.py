"""A container's life: create, start, stop, wait, and reaching its main process."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, closing, contextmanager, suppress
from datetime import datetime
from signal import SIGKILL

from aenv_cli.config import Settings
from aenv_cli.errors import Conflict, GuestUnresponsive, NotFound
from aenv_cli.runtime.agent import Process
from aenv_cli.runtime.containers.attachment import Attachment
from aenv_cli.runtime.containers.following import Followers
from aenv_cli.runtime.containers.lines import Selection, read_lines
from aenv_cli.runtime.containers.log import LogEntry, Reader, Stream
from aenv_cli.runtime.containers.logs import Logs
from aenv_cli.runtime.containers.saved import running_in
from aenv_cli.runtime.containers.specs import check_spec, shape_for, signal_number
from aenv_cli.runtime.containers.starting import Starts
from aenv_cli.runtime.containers.stopping import Stopper
from aenv_cli.runtime.containers.waiting import Condition, Exit, Waiting
from aenv_cli.runtime.history import Events
from aenv_cli.runtime.machine.guest import Guest
from aenv_cli.runtime.records import MainProcess, MainSpec, Sandbox, SandboxOptions, Snapshot
from aenv_cli.runtime.sandbox.errors import not_running
from aenv_cli.runtime.sandbox.service import Sandboxes
from aenv_cli.runtime.tasks import uninterruptible
from aenv_cli.runtime.templates import Shape, Templates

# How long a guest may take to pass a signal on, and to report the end of a killed process.
ANSWER_SECONDS = 120


class Containers:
    """Each method takes a sandbox's ID, its name or a unique prefix of its ID."""

    def __init__(
        self,
        settings: Settings,
        sandboxes: Sandboxes,
        templates: Templates,
        logs: Logs,
        events: Events,
        waiting: Waiting,
        followers: Followers,
        starts: Starts,
        stopper: Stopper,
    ) -> None:
        self._memory_mb = settings.container_memory_mb
        self._sandboxes = sandboxes
        self._templates = templates
        self._logs = logs
        self._events = events
        self._waiting = waiting
        self._followers = followers
        self._starts = starts
        self._stopper = stopper
        self.settle, self.remove_if_stopped = stopper.settle, stopper.remove_if_stopped
        self.keep_awake = starts.keep_awake
        events.on_event.add(followers.notice_oom_kill)

    def _find(self, reference: str) -> tuple[Sandbox, MainProcess]:
        sandbox = self._sandboxes.find(reference)
        if sandbox.main is None:
            raise Conflict(
                f"sandbox {sandbox.id} has no main process",
                hint="`aenv run -d` starts a sandbox that has one",
            )
        return sandbox, sandbox.main

    def shape(self) -> Shape:
        """The size of a container that has no limits."""
        return Shape(memory_mb=self._memory_mb)

    async def sized(self, template: Snapshot, spec: MainSpec) -> Snapshot:
        """Return a form of the template that has room for the limits, unless its processes fix its size."""
        check_spec(spec)
        is_fixed = template.kind != "template" and template.manifest.frozen
        shape = Shape() if is_fixed else shape_for(spec, template.manifest, self._memory_mb)
        return await self._templates.warm(template, shape)

    async def create(
        self, snapshot: Snapshot, options: SandboxOptions, spec: MainSpec, *, template: Snapshot | None = None
    ) -> Sandbox:
        check_spec(spec)
        if running_in(snapshot.manifest):
            raise Conflict(
                f"snapshot {snapshot.label} already has a running main process",
                hint=f"`aenv start {snapshot.label}` lets that go on",
            )
        return await self._sandboxes.create(snapshot, options, MainProcess(spec=spec), template=template)

    async def start(self, reference: str) -> bool:
        """Run the main process on the sandbox's disk. Return False if it runs already."""
        return await self._starts.start(self._find(reference)[0].id, None) is not None

    async def run(self, reference: str, *, timeout: int | None = None) -> Sandbox:
        """Like `start`, but return the record as of the start: by now the sandbox may have removed itself."""
        sandbox = self._find(reference)[0]
        return await self._starts.start(sandbox.id, timeout) or self._sandboxes.find(sandbox.id)

    async def rename(self, reference: str, name: str) -> Sandbox:
        old_name = self._sandboxes.find(reference).options.name
        renamed = await self._sandboxes.rename(reference, name)
        self._events.publish("renamed", renamed, old_name=old_name)
        return renamed

    def disk(self, reference: str, *, writes: bool = False) -> AbstractAsyncContextManager[Guest]:
        """Yield a guest that has the sandbox's files, and leave its status as it is.

        With `writes`, the block ends with an error unless what it wrote is sure to be kept.
        """
        return self._starts.disk(self._find(reference)[0].id, writes=writes)

    @uninterruptible
    async def stop(self, reference: str, *, signal: int | None = None, timeout: float | None = None) -> bool:
        """Send a signal, and kill after `timeout` unless that is negative. Return False if it did not run."""
        sandbox, main = await self._halted(reference)
        if main.status != "running":
            await self._stopper.settle(sandbox.id)
            return False
        grace = main.spec.stop_timeout if timeout is None else timeout
        await self._end(
            sandbox.id, signal or main.spec.stop_signal, None if grace is None or grace < 0 else grace
        )
        self._events.publish("stopped", self._sandboxes.get(sandbox.id) or sandbox)
        return True

    @uninterruptible
    async def kill(self, reference: str, signal: int = SIGKILL) -> None:
        sandbox, main = self._find(reference)
        if signal in (SIGKILL, main.spec.stop_signal):
            sandbox, main = await self._halted(sandbox.id)
        if main.status != "running":
            raise not_running(sandbox)
        await (self._end(sandbox.id, signal, 0) if signal == SIGKILL else self._signal(sandbox.id, signal))

    @uninterruptible
    async def restart(
        self, reference: str, *, signal: int | None = None, timeout: float | None = None
    ) -> None:
        sandbox_id = self._find(reference)[0].id
        with self._stopper.sparing(sandbox_id):
            await self.stop(sandbox_id, signal=signal, timeout=timeout)
            self._events.publish("restarted", await self.run(sandbox_id))

    async def _halted(self, reference: str) -> tuple[Sandbox, MainProcess]:
        """Find a sandbox, and keep its restart policy from undoing its caller's stop."""
        sandbox, main = self._find(reference)
        if main.spec.restart != "no":
            await self._starts.halt_restarts(sandbox.id)
        return self._find(sandbox.id)

    async def _end(self, sandbox_id: str, signal: int, grace: float | None) -> None:
        ended = self.wait(sandbox_id)
        try:
            for number, seconds in ((signal, grace), (SIGKILL, ANSWER_SECONDS))[signal == SIGKILL :]:
                with suppress(Conflict, NotFound):  # It may have ended meanwhile.
                    await self._signal(sandbox_id, number)
                    if number == SIGKILL:
                        self._logs.of(sandbox_id).stop_holding_back()
                if (await asyncio.wait([ended], timeout=seconds))[0]:
                    ended.result()
                    return await self._stopper.settle(sandbox_id)
        finally:
            ended.cancel()
        raise _silent(sandbox_id)

    async def _signal(self, sandbox_id: str, number: int) -> None:
        signal_number(str(number))
        self.keep_awake(sandbox_id)
        (await self._process(sandbox_id, wake=True)).signal(number)
        self._events.publish("main_signaled", self._sandboxes.find(sandbox_id), signal=str(number))

    async def _process(self, sandbox_id: str, *, wake: bool) -> Process:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                while True:
                    async with self._sandboxes.guest(sandbox_id, wake=wake):
                        if process := self._followers.listening_to(sandbox_id):
                            return process
                    await self._followers.changed(sandbox_id)
        except TimeoutError:
            raise _silent(sandbox_id) from None

    async def resize(self, reference: str, columns: int, rows: int) -> None:
        (await self._process(self._find(reference)[0].id, wake=False)).resize(columns, rows)

    def wait(self, reference: str, condition: Condition = "not-running") -> asyncio.Future[Exit]:
        """The wait begins with the call. Cancel the future to give it up."""
        sandbox, main = self._find(reference)
        return self._waiting.for_exit(sandbox.id, main, condition)

    def logs(
        self,
        reference: str,
        *,
        stdout: bool = True,
        stderr: bool = True,
        tail: int | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        follow: bool = False,
    ) -> AsyncGenerator[list[LogEntry]]:
        """Yield batches of lines. `follow` goes on until the main process does not run."""
        sandbox = self._find(reference)[0]
        wanted: dict[Stream, bool] = {"stdout": stdout, "stderr": stderr}
        since_ns, until_ns = (round(one.timestamp() * 1e6) * 1000 if one else None for one in (since, until))
        selection = Selection({one for one in wanted if wanted[one]}, tail, since_ns, until_ns)

        async def batches() -> AsyncGenerator[list[LogEntry]]:
            ended = self.wait(sandbox.id) if follow else None
            try:
                async with aclosing(read_lines(self._logs.of(sandbox.id), selection, ended)) as lines:
                    async for batch in lines:
                        yield batch
                if ended and ended.done():
                    ended.result()
            finally:
                if ended:
                    ended.cancel()

        return batches()

    @contextmanager
    def attach(self, reference: str, *, logs: bool = False) -> Iterator[Attachment]:
        """With `logs`, the output begins with what has been kept of that so far."""
        sandbox, main = self._find(reference)
        log = self._logs.of(sandbox.id)
        ended = self.wait(sandbox.id, "next-exit")
        try:
            with closing(Reader(log, log.start if logs else log.end, is_lossless=True)) as reader:
                yield Attachment(sandbox.id, main.spec, reader, ended, self._followers)
        finally:
            ended.cancel()


def _silent(sandbox_id: str) -> GuestUnresponsive:
    return GuestUnresponsive(
        f"sandbox {sandbox_id} has not answered for {ANSWER_SECONDS} s",
        hint=f"`aenv rm {sandbox_id}` removes it",
    )
