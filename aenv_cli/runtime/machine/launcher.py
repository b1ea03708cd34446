"""The quickest way to a running guest: a ready machine, else a standby VMM, else a new one."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from functools import partial

from aenv_cli.errors import AenvError
from aenv_cli.registry.manifest import Manifest
from aenv_cli.runtime.extension import Launch
from aenv_cli.runtime.folders import shares_of
from aenv_cli.runtime.machine.guest import Guest
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.machine.pool import Pools
from aenv_cli.runtime.machine.premounted import Premounted, mounts_key
from aenv_cli.runtime.machine.running import RunningMachines
from aenv_cli.runtime.machine.services import HostServices
from aenv_cli.runtime.machine.standby import Standby, StandbySpec
from aenv_cli.runtime.network import EgressRules, Peering
from aenv_cli.runtime.records import Sandbox, Snapshot
from aenv_cli.runtime.tasks import in_background

READY_SECONDS = 120
STANDBY_SECONDS = 30
# How long standbys outlast the last running sandbox.
QUIET_SECONDS = 1


class Launcher:
    def __init__(self, running: RunningMachines) -> None:
        self._running = running
        self._ready = Pools[Instance](READY_SECONDS)
        self._standbys = Pools[Standby](STANDBY_SECONDS)
        self._premounted = Pools[Premounted](STANDBY_SECONDS)
        # When each kind was last restored, oldest first.
        self._restored: OrderedDict[Hashable, float] = OrderedDict()
        self._quiet: asyncio.TimerHandle | None = None
        self._closed = False
        running.on_empty.add(self._watch_for_quiet)

    async def launch(
        self,
        host: HostServices,
        snapshot: Snapshot,
        sandbox: Sandbox,
        label: str,
        *,
        peering: Peering,
        in_crowd: bool = False,
    ) -> Instance:
        """`in_crowd` is for a fork's children, which come all at once and must share their memory."""
        hostname, egress = sandbox.hostname, sandbox.options.egress_in_force
        # Any other guest may have its folders mounted already, over the image's files.
        frozen = snapshot.manifest.frozen
        is_fresh = not frozen or frozen.awaits_volumes or snapshot.kind in ("template", "cached")
        shares = shares_of(host.home, host.settings, sandbox, may_seed=is_fresh)
        launch = partial(
            Instance.launch,
            host,
            snapshot.manifest,
            hostname=hostname,
            egress=egress,
            label=label,
            peering=peering,
            shares=shares,
        )
        options = sandbox.options
        if options.extension_params:  # They may stand for a firewall, so a start without it would mislead.
            host.require_extension()
        if host.extension or options.boot_args:
            return await launch(announced=Launch(sandbox.id, options.extension_params, options.boot_args))
        if not shares and (instance := await self._take_ready(host, snapshot, hostname, egress, peering)):
            return instance
        specs = [] if in_crowd or not host.settings.standby_machines else self._specs_for(snapshot, sandbox)
        instance = await launch(standby=await self._take_standby(specs))
        spec = next(filter(self._is_in_demand, specs), None)
        if spec and not self._closed:
            self._standbys.fill(spec, host.settings.standby_machines, partial(Standby.make, host, spec))
            self._watch_for_quiet()
        return instance

    def premounted(self, host: HostServices, manifest: Manifest, project: str) -> Manifest:
        """Return a manifest that awaits volumes, or one that has mounted them if they are in demand."""
        kind = (project, mounts_key(manifest))
        if self._is_in_demand(kind) and host.settings.standby_machines and not self._closed:
            self._premounted.fill(kind, 1, partial(Premounted.make, host, manifest))
        found = self._premounted.peek(kind)
        return found.applied_to(manifest) if found else manifest

    def _specs_for(self, snapshot: Snapshot, sandbox: Sandbox) -> list[StandbySpec]:
        """Return the kinds of standby that may serve, the best first."""
        # The one that a start has put volumes into is no sandbox's own, and has its template's memory.
        if snapshot.kind == "internal" and (snapshot.sandbox_id or not snapshot.manifest.drives):
            sharing = [False]
        elif snapshot.kind == "snapshot" and sandbox.id in self._running:
            sharing = [True, False]  # A rollback often goes to a snapshot that nothing has restored yet.
        else:
            sharing = [True]
        specs = (
            StandbySpec.of(snapshot.manifest, sandbox.options.egress_in_force, shared=one) for one in sharing
        )
        return list(filter(None, specs))

    async def _take_standby(self, specs: list[StandbySpec]) -> Standby | None:
        for spec in specs:
            while standby := self._standbys.take(spec):
                if standby.is_alive:
                    return standby
                await standby.destroy()
        return None

    def _is_in_demand(self, spec: Hashable) -> bool:
        """Note a restore, and return whether it follows another. Most snapshots are started only once."""
        now = time.monotonic()
        while self._restored and next(iter(self._restored.values())) < now - STANDBY_SECONDS:
            self._restored.popitem(last=False)
        is_known = self._restored.pop(spec, None) is not None
        self._restored[spec] = now
        return is_known

    def _watch_for_quiet(self) -> None:
        def check() -> None:
            if not self._running:
                in_background(self._standbys.clear(), "end the standby machines")

        if self._quiet:
            self._quiet.cancel()
        self._quiet = asyncio.get_running_loop().call_later(QUIET_SECONDS, check)

    async def _take_ready(
        self, host: HostServices, snapshot: Snapshot, hostname: str, egress: EgressRules, peering: Peering
    ) -> Instance | None:
        """Only templates have any: a snapshot's processes are a user's, and must not run unasked."""
        is_template = snapshot.kind in ("template", "cached") and snapshot.manifest.frozen
        if not host.settings.ready_machines or not is_template or egress != EgressRules() or self._closed:
            return None
        kind = (snapshot.id, *snapshot.manifest.layers)
        self._ready.fill(kind, host.settings.ready_machines, partial(self._make_ready, host, snapshot))
        while instance := self._ready.take(kind):
            with suppress(AenvError):
                if instance.storage.alive:
                    await instance.rename(hostname)
                    if peering.endpoints:
                        await instance.join(peering)
                    return instance
            await instance.destroy()
        return None

    @staticmethod
    async def _make_ready(host: HostServices, snapshot: Snapshot) -> Instance:
        instance = await Instance.launch(host, snapshot.manifest, hostname="spare", egress=EgressRules())
        try:
            await Guest(await instance.agent(), snapshot.manifest.config, {}, "").try_shell()
        except BaseException:
            await instance.destroy()
            raise
        return instance

    async def clear(self) -> None:
        await asyncio.gather(self._ready.clear(), self._standbys.clear(), self._premounted.clear())

    async def close(self) -> None:
        self._closed = True
        await self.clear()
