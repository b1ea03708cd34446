"""Putting a machine under a stopped sandbox: to run its main process, or only to reach its files."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakSet

from aenv_cli.errors import AenvError, NotFound
from aenv_cli.runtime.containers.launching import MainLauncher
from aenv_cli.runtime.containers.saved import running_in
from aenv_cli.runtime.containers.stopping import Stopper
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.machine.guest import Guest
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.records import Sandbox, Snapshot, now
from aenv_cli.runtime.sandbox.deadlines import deadline_in
from aenv_cli.runtime.sandbox.errors import not_running
from aenv_cli.runtime.sandbox.interruptions import raise_if_ended
from aenv_cli.runtime.sandbox.published_ports import PublishedPorts
from aenv_cli.runtime.sandbox.saving import Saver
from aenv_cli.runtime.sandbox.service import Sandboxes
from aenv_cli.runtime.sandbox.starting import Starter
from aenv_cli.runtime.tasks import uninterruptible

# The status of a start that failed for any reason but its program.
_CANNOT_START = 128


class Starts:
    def __init__(
        self,
        core: Core,
        starter: Starter,
        sandboxes: Sandboxes,
        ports: PublishedPorts,
        launcher: MainLauncher,
        stopper: Stopper,
        saver: Saver,
    ) -> None:
        self._records = core.records
        self._snapshots = core.snapshots
        self._running = core.running
        self._supervisor = core.supervisor
        self._activity = core.activity
        self._members = core.members
        self._starter = starter
        self._sandboxes = sandboxes
        self._ports = ports
        self._launcher = launcher
        self._stopper = stopper
        self._saver = saver
        # How many callers use each sandbox's files, and the machines that were woken from a pause for that.
        self._visitors: Counter[str] = Counter()
        self._woken: WeakSet[Instance] = WeakSet()

    @uninterruptible
    async def start(self, sandbox_id: str, timeout: int | None) -> Sandbox | None:
        """Return None if it runs already."""
        async with self._supervisor.locked(sandbox_id) as sandbox:
            if sandbox.status == "running":
                return None
            if sandbox.status == "paused":
                raise not_running(sandbox)
            return await self._start(sandbox, timeout, restarts=0)

    @uninterruptible
    async def restart_if_due(self, sandbox_id: str) -> None:
        with suppress(NotFound):
            async with self._supervisor.locked(sandbox_id) as sandbox:
                if sandbox.main and sandbox.main.awaits_restart:
                    await self._start(sandbox, None, restarts=sandbox.main.restarts + 1)

    @uninterruptible
    async def halt_restarts(self, sandbox_id: str) -> None:
        """Let a main process stay ended, until a caller starts it."""
        async with self._supervisor.locked(sandbox_id) as sandbox:
            assert sandbox.main
            self._records.commit(sandbox.but(main=sandbox.main.but(is_halted=True)))

    async def _start(self, sandbox: Sandbox, timeout: int | None, *, restarts: int) -> Sandbox:
        sandbox = await self._without_used_machine(sandbox)
        assert sandbox.main
        sandbox = sandbox.but(main=sandbox.main.but(restarts=restarts))
        try:
            return await self._run(sandbox, sandbox.options.timeout if timeout is None else timeout)
        except AenvError as error:
            self._record_failure(sandbox, error)
            raise

    async def _without_used_machine(self, sandbox: Sandbox) -> Sandbox:
        if self._running.get(sandbox.id) in self._saver.unused_machines:
            return sandbox
        return await self._saver.end_machine(sandbox)

    async def _run(self, sandbox: Sandbox, timeout: int) -> Sandbox:
        with self._ports.reserving(() if sandbox.has_ports_open else sandbox.options.ports) as ports:
            if ports:
                sandbox = sandbox.but(options=sandbox.options.model_copy(update={"ports": ports}))
            if instance := self._running.get(sandbox.id):
                with self._members.starting(sandbox, instance.host):
                    self._members.check_agents(sandbox, instance)
                    self._saver.unused_machines.discard(instance)
                    started = await self._launcher.spawn(sandbox, instance)
                return self._records.commit(
                    started.but(started_at=now(), end_at=deadline_in(timeout)), "started"
                )
            return await self._starter.run(sandbox, self._disk_of(sandbox), "started", sandbox.id, timeout)

    def _disk_of(self, sandbox: Sandbox) -> Snapshot:
        """Its newest disk, with the memory only if no main process has run in that."""
        snapshot = self._snapshots.get(sandbox.newest_disk_id)
        if sandbox.state == "crashed" or running_in(snapshot.manifest):
            return self._snapshots.add_cold(snapshot)
        return snapshot

    def _record_failure(self, sandbox: Sandbox, error: AenvError) -> None:
        assert sandbox.main
        status = getattr(error, "exit_status", _CANNOT_START)
        main = sandbox.main.but(
            runs=sandbox.main.runs + 1,
            exit_code=status,
            oom_killed=False,
            error=error.message,
            is_halted=True,
        )
        self._records.commit(sandbox.but(main=main), f"its main process did not start: {error.message}")

    @asynccontextmanager
    async def disk(self, sandbox_id: str, *, writes: bool) -> AsyncIterator[Guest]:
        self._visitors[sandbox_id] += 1
        try:
            with self._activity.using(sandbox_id):
                sandbox, instance = await self._machine_for_files(sandbox_id)
                async with self._sandboxes.guest_in(sandbox, instance, explain=True) as guest:
                    yield guest
                if writes:  # A stop that is under way may have flushed the disk before them.
                    await raise_if_ended(self._records, self._supervisor, sandbox_id, instance)
        finally:
            self._visitors -= Counter([sandbox_id])
            await self._pause_again(sandbox_id)

    @uninterruptible
    async def _machine_for_files(self, sandbox_id: str) -> tuple[Sandbox, Instance]:
        event = "started for access to its files"
        async with self._supervisor.locked(sandbox_id) as sandbox:
            assert sandbox.main
            if sandbox.main.status != "running":
                sandbox = await self._without_used_machine(sandbox)
                if not sandbox.machine:
                    disk = self._disk_of(sandbox)
                    sandbox = await self._starter.run(sandbox, disk, event, sandbox.id, 0, main=False)
                    self._saver.unused_machines.add(self._running[sandbox.id])
            elif not sandbox.machine:
                is_paused, last = not sandbox.idle, self._snapshots.get(sandbox.snapshot_id)
                sandbox = await self._starter.run(sandbox, last, event, sandbox.id)
                if is_paused:
                    self._woken.add(self._running[sandbox.id])
            return sandbox, self._running[sandbox.id]

    @uninterruptible
    async def _pause_again(self, sandbox_id: str) -> None:
        # A wake whose caller has hung up may still hold the lock.
        with suppress(NotFound):
            async with self._supervisor.locked(sandbox_id) as sandbox:
                if sandbox_id not in self._visitors and self.keep_awake(sandbox_id):
                    await self._stopper.pause(sandbox)

    def keep_awake(self, sandbox_id: str) -> bool:
        """Return whether the sandbox was woken only for its files. It is then not paused again."""
        instance = self._running.get(sandbox_id)
        if instance and instance in self._woken:
            self._woken.remove(instance)
            return True
        return False
