"""A disk that changes step by step. Each step is run in a machine, or found in the cache.

Only the disk is saved after a step, so a cached step serves any size of machine and any hypervisor.
"""

import hashlib
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext

from aenv_cli.errors import LimitExceeded
from aenv_cli.registry.manifest import ImageConfig, LayerChain, Manifest
from aenv_cli.runtime.build.cache import BuildCache, CacheMount
from aenv_cli.runtime.build.commands import CommandFailed
from aenv_cli.runtime.build.log import BuildLog
from aenv_cli.runtime.build.machine import BuildMachine
from aenv_cli.runtime.machine.guest import DEFAULT_PATH
from aenv_cli.runtime.machine.services import HostServices
from aenv_cli.runtime.tenancy import RunningQuota

# The deepest chain that OverlayBD's own tools read is 255, and sandboxes add to it.
LAYER_LIMIT = 200
# Goes up when a step with the same facts comes to give another result, so that no older one is found.
_KEY_VERSION = 2

Action = Callable[[BuildMachine], Awaitable[None]]


class Stage:
    def __init__(
        self,
        host: HostServices,
        quota: RunningQuota,
        cache: BuildCache,
        log: BuildLog,
        start: Manifest,
        *,
        force: bool,
    ) -> None:
        self.manifest = start
        # Whether steps run even where the cache has them.
        self.force = force
        self.log = log
        self._host = host
        self._quota = quota
        self._cache = cache
        self._machine: BuildMachine | None = None
        self._running = AsyncExitStack()

    @property
    def config(self) -> ImageConfig:
        return self.manifest.config

    @property
    def env(self) -> dict[str, str]:
        return {"PATH": DEFAULT_PATH, **self.config.env}

    def configure(self, **changes: object) -> None:
        self.manifest = self.manifest.model_copy(update={"config": self.config.model_copy(update=changes)})

    async def machine(self, drives: Mapping[str, LayerChain] = {}, *, online: bool = True) -> BuildMachine:
        """Return a machine that has the disk as it is now. The last one serves where it can."""
        if self._machine is None or not self._machine.has(drives, online=online):
            await self.stop_machine()
            await self._running.enter_async_context(self._quota.admit_temporary(self.manifest.memory_mb))
            self._machine = await BuildMachine.boot(self._host, self.manifest, drives, online=online)
            self._running.push_async_callback(self._machine.destroy)
        return self._machine

    async def stop_machine(self) -> None:
        self._machine = None
        await self._running.aclose()

    async def change(
        self,
        title: str,
        facts: object,
        action: Action,
        drives: Mapping[str, LayerChain] = {},
        caches: Sequence[CacheMount] = (),
        *,
        online: bool = True,
    ) -> None:
        """Do a step. `facts` must hold all that its result depends on, other than the disk.

        What it writes to `drives` is lost. Each of the `caches` is a drive named by its key, and is kept.
        """
        start = [self.manifest.architecture, self.manifest.disk.model_dump()]
        described = json.dumps([_KEY_VERSION, start, facts], sort_keys=True)
        key = hashlib.sha256(described.encode()).hexdigest()
        # A build that comes to a step while another runs it waits, and then finds it in the cache.
        async with nullcontext() if self.force else self._cache.lock(key):
            if disk := None if self.force else self._cache.find(key):
                self.log.say_cached(title)
                await self.stop_machine()
            else:
                self.log.say(title)
                if len(self.manifest.disk.layers) >= LAYER_LIMIT:
                    hint = "join some steps into one"
                    raise LimitExceeded(f"the disk has reached the limit of {LAYER_LIMIT} layers", hint=hint)
                async with self._cache.borrow(caches, afresh=self.force) as borrowed:
                    machine = await self.machine({**drives, **borrowed}, online=online)
                    disk = await self._perform(machine, key, action, list(borrowed))
        self.manifest = self.manifest.model_copy(update={"disk": disk})

    async def _perform(
        self, machine: BuildMachine, key: str, action: Action, caches: list[str]
    ) -> LayerChain:
        def keep_caches(saved: Manifest) -> None:
            drives = {drive.name: drive.volume for drive in saved.drives if drive.name in caches}
            for name, disk in drives.items():
                self._cache.add(name, saved, disk)
            machine.note_saved(drives)

        def keep_all(saved: Manifest) -> None:
            self._cache.add(key, saved, saved.disk)
            keep_caches(saved)

        try:
            await action(machine)
        except CommandFailed:
            if caches:  # What it has downloaded serves the next attempt.
                await machine.save(keep_caches)
            raise
        return (await machine.save(keep_all)).disk
