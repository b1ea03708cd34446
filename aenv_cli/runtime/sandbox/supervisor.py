"""Keeping each record true of its machine: one change at a time, and a crash noticed before the next."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from aenv_cli.config import Home, Settings
from aenv_cli.errors import AenvError, Busy
from aenv_cli.registry.layers import LayerStore
from aenv_cli.runtime.machine.instance import Ending, Instance
from aenv_cli.runtime.machine.outages import Urgency
from aenv_cli.runtime.machine.running import RunningMachines
from aenv_cli.runtime.machine.services import HostServices, machines_folder
from aenv_cli.runtime.projects import unscoped
from aenv_cli.runtime.records import Sandbox
from aenv_cli.runtime.sandbox.adoption import Adoption
from aenv_cli.runtime.sandbox.crashes import Crash, Crashes
from aenv_cli.runtime.sandbox.records import SandboxRecords
from aenv_cli.runtime.tasks import in_background, step, uninterruptible
from aenv_cli.runtime.vmm import end_machines
from aenv_cli.runtime.vmm.console import last_words

log = logging.getLogger(__name__)

_RESTART_DELAY = 5
# A guest whose console says that it has halted, and that is silent for this long, has.
_HALT_SECONDS = 3


class Supervisor:
    def __init__(
        self,
        home: Home,
        settings: Settings,
        layers: LayerStore,
        records: SandboxRecords,
        running: RunningMachines,
        crashes: Crashes,
        adoption: Adoption,
    ) -> None:
        self._home = home
        self._settings = settings
        self._layers = layers
        self._records = records
        self._running = running
        self._crashes = crashes
        self._adoption = adoption
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._host: HostServices | None = None
        self._host_lock = asyncio.Lock()
        self._storage_watch: asyncio.Task[object] | None = None
        self._halt_suspects: set[Instance] = set()
        self._dismissed: dict[asyncio.Task[object], str] = {}
        self._closed = False

    def _lock(self, sandbox_id: str) -> asyncio.Lock:
        return self._locks.setdefault(sandbox_id, asyncio.Lock())

    def is_changing(self, sandbox_id: str) -> bool:
        return self._lock(sandbox_id).locked()

    @asynccontextmanager
    async def locked(self, reference: str) -> AsyncIterator[Sandbox]:
        """Yield a sandbox's record while nothing else changes its state."""
        sandbox = self._records.find(reference)
        if sandbox.state == "running" and sandbox.id not in self._running:
            await self.services()
        async with self._lock(sandbox.id):
            instance = self._running.get(sandbox.id)
            if instance and not (instance.machine.process.running and instance.storage.alive):
                await self._record_crash(sandbox.id, instance)
            yield self._records.find(sandbox.id)

    @property
    def urgency(self) -> Urgency:
        """Before the host's services start, no machine can be waiting for a store."""
        return self._host.urgency if self._host else Urgency()

    def enlist(self, sandbox_id: str, instance: Instance) -> None:
        self._running.add(sandbox_id, instance)
        in_background(self._watch(sandbox_id, instance), f"record the crash of sandbox {sandbox_id}")
        instance.machine.on_halt.add(lambda: self._suspect_halt(sandbox_id, instance))

    async def retire(self, sandbox_id: str, ending: Ending) -> None:
        """End a sandbox's machine, if it has one."""
        if instance := self._running.take(sandbox_id):
            await instance.destroy(ending)
            self._release_orphans()
        if earlier := [task for task, owner in self._dismissed.items() if owner == sandbox_id]:
            await asyncio.wait(earlier)

    def dismiss(self, sandbox_id: str, instance: Instance, ending: Ending) -> None:
        """End a machine that another has replaced. Its guest stops now, and the rest follows."""
        instance.ending = ending
        instance.machine.process.send_kill()
        task = in_background(instance.destroy(ending), f"end machine {instance.name}")
        self._dismissed[task] = sandbox_id
        task.add_done_callback(self._dismissed.pop)

    async def _watch(self, sandbox_id: str, instance: Instance) -> None:
        if instance.storage.alive:  # Otherwise it died during the launch, and nobody has ended the machine.
            await instance.machine.process.wait()
        async with self._lock(sandbox_id):
            if self._running.get(sandbox_id) is instance:
                await self._record_crash(sandbox_id, instance)

    def _suspect_halt(self, sandbox_id: str, instance: Instance) -> None:
        if instance not in self._halt_suspects:
            self._halt_suspects.add(instance)
            in_background(self._end_if_halted(sandbox_id, instance), f"end halted sandbox {sandbox_id}")

    async def _end_if_halted(self, sandbox_id: str, instance: Instance) -> None:
        # The lock keeps a capture from freezing a guest that only printed those words.
        async with self._lock(sandbox_id):
            is_running = self._running.get(sandbox_id) is instance
            if is_running and not await _answers(instance) and instance.machine.process.running:
                crash = Crash("guest_power_off", f"its guest halted: {last_words(instance.folder)}")
                await self._record_crash(sandbox_id, instance, crash)
        self._halt_suspects.discard(instance)

    async def _record_crash(self, sandbox_id: str, instance: Instance, crash: Crash | None = None) -> None:
        await instance.machine.kill()
        sandbox, disks = self._records.find(sandbox_id), None
        crash = crash or Crash.of_exit(instance.folder, instance.machine.process)
        crash = crash.after(await instance.stores.last_failure())
        try:
            disks = await instance.seal_disks()
        except AenvError as error:
            if instance.storage.alive:
                log.warning("cannot keep the disk of crashed sandbox %s: %s", sandbox_id, error)
            else:
                crash = Crash("storage_died", "the storage process died")
                with suppress(AenvError):  # The crash is a fact, whether or not a new one can start.
                    await self.services()
        self._crashes.record(sandbox, crash, disks)
        await self.retire(sandbox_id, Ending.CRASHED)

    def _release_orphans(self) -> None:
        if self._adoption.is_done:
            self._crashes.release_orphans()

    @property
    def was_in_use(self) -> bool:
        """Whether the host's services run, or an earlier node ended without stopping them."""
        return machines_folder(self._home).exists() or bool(self._records.count("running"))

    async def services(self) -> HostServices:
        """Return the host's services. They start at the first need, so that a listing needs no hypervisor."""
        if self._host and self._adoption.is_done and self._host.storage.alive:
            return self._host
        with unscoped():
            return await self._start_services()

    @uninterruptible
    async def _start_services(self) -> HostServices:
        async with self._host_lock:
            if self._closed:
                raise Busy("the node is stopping", hint="try again in a moment")
            with step("start the storage process and the network"):
                if self._host is None:
                    machines = [sandbox.machine for sandbox in self._adoption.waiting() if sandbox.machine]
                    await end_machines(machines_folder(self._home), but=[one.name for one in machines])
                    self._host = await HostServices.start(self._home, self._settings, self._layers, machines)
                elif not self._host.storage.alive:
                    await self._replace_storage(self._host)
                if not self._adoption.is_done:
                    await self._adoption.run(self._host, self.enlist)
                    self._storage_watch = in_background(self._watch_storage(), "restart the storage process")
            return self._host

    async def _watch_storage(self) -> None:
        while True:
            try:
                await (await self.services()).storage.wait_closed()
            except AenvError as error:
                log.error("%s", error)
                await asyncio.sleep(_RESTART_DELAY)

    async def _replace_storage(self, host: HostServices) -> None:
        """Every machine has lost its disk and memory. Each one's watch then records the crash."""
        log.error("the storage process died")
        for instance in list(self._running.values()):
            await instance.machine.kill()
        with step("restart the storage process"):
            # Its socket can close before it lets go of its layers.
            await host.storage.stop()
            await self._crashes.recover_orphans()
            self._release_orphans()
            await host.restart_storage()

    async def close(self) -> None:
        """End the host's services, unless a sandbox still runs on them: the next node adopts it."""
        async with self._host_lock:
            self._closed = True
            if self._dismissed:
                await asyncio.wait(list(self._dismissed))
            if self._storage_watch:
                self._storage_watch.cancel()
            if self._host and not self._running and not self._adoption.waiting():
                await self._host.stop()


async def _answers(instance: Instance) -> bool:
    with suppress(AenvError, TimeoutError):
        async with asyncio.timeout(_HALT_SECONDS):
            if instance.machine.process.running:
                await (await instance.agent()).ping()
                return True
    return False
