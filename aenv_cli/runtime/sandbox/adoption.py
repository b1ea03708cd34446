"""Taking over from the home's last node: its machines, its crashes and its leftovers."""

import logging
from collections.abc import Callable, Collection

from aenv_cli.errors import NoSpace
from aenv_cli.registry.layers import LayerStore, Lease
from aenv_cli.runtime.catalog.startup_cleanup import BEFORE_REBOOT
from aenv_cli.runtime.folders import shares_of
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.machine.resources import disk_names, memory_name
from aenv_cli.runtime.machine.running import RunningMachines
from aenv_cli.runtime.machine.services import HostServices, machines_folder
from aenv_cli.runtime.records import Sandbox
from aenv_cli.runtime.sandbox.crashes import Crash, Crashes
from aenv_cli.runtime.sandbox.records import SandboxRecords
from aenv_cli.runtime.snapshot.durability import Durability
from aenv_cli.runtime.snapshot.service import Snapshots
from aenv_cli.runtime.storage import layers_by_disk, layers_of_disks
from aenv_cli.runtime.vmm import VmProcess, end_machines

log = logging.getLogger(__name__)


class Adoption:
    def __init__(
        self,
        layers: LayerStore,
        records: SandboxRecords,
        snapshots: Snapshots,
        durability: Durability,
        running: RunningMachines,
        crashes: Crashes,
    ) -> None:
        self._layers = layers
        self._records = records
        self._snapshots = snapshots
        self._durability = durability
        self._running = running
        self._crashes = crashes
        self.is_done = False
        # Machines of the last node may need layers that no snapshot lists. Once adopted they hold their own.
        self._lease = Lease(layers)
        self._lease.hold_all(layers_of_disks(layers.root))
        for sandbox in self.waiting():
            self._lease.hold_all(snapshots.get(sandbox.snapshot_id).manifest.layers)

    def waiting(self) -> list[Sandbox]:
        """The sandboxes that the catalog has as running, and that have no machine in this process."""
        return [one for one in self._records.by_start(["running"]) if one.id not in self._running]

    async def run(self, host: HostServices, enlist: Callable[[str, Instance], None]) -> None:
        """After a failure it can be called again, and goes on where it stopped."""
        attached = await host.storage.attachments()
        await self._crashes.recover_orphans()
        for sandbox in self.waiting():
            if instance := await self._adopt(host, sandbox, attached):
                enlist(sandbox.id, instance)
                self._records.on_change.notify(sandbox.id, sandbox)
        alive = self._running.names
        for name in attached:
            if name.partition("-")[0] not in alive:
                await host.storage.detach(name)
        await end_machines(machines_folder(host.home), but=alive)
        if host.extension:
            await host.extension.stop_all(but=alive)
        self.is_done = True
        self._crashes.release_orphans()
        self._collect_leftovers()

    def _collect_leftovers(self) -> None:
        """A disk's top layer is among the suspects, and gets its file before the node hears of its seal."""
        suspects = self._layers.ids()  # First, so that the disks' records name whatever was sealed by now.
        in_use = layers_by_disk(self._layers.root)
        for instance in self._running.values():
            instance.hold_disks(in_use)
        self._lease.release(self._lease.held)
        self._durability.consider(layers=suspects)

    async def _adopt(
        self, host: HostServices, sandbox: Sandbox, attached: Collection[str]
    ) -> Instance | None:
        """Return the sandbox's machine, or record its crash."""
        assert sandbox.machine
        record, base = sandbox.machine, self._snapshots.get(sandbox.snapshot_id).manifest
        names = [name for name in disk_names(record.name, len(base.drives)) if name in attached]
        process = VmProcess.find(record.pid, record.started)
        if process and names:
            shares = shares_of(host.home, host.settings, sandbox)
            return await Instance.adopt(host, base, record, process, hostname=sandbox.hostname, shares=shares)
        if names:
            failure = await host.storage.last_failure([*names, memory_name(record.name)])
            crash = Crash.of_exit(machines_folder(host.home) / record.name).after(failure)
        else:
            cause = "host_restarted" if record.started == BEFORE_REBOOT else "storage_died"
            crash = Crash(cause, "the storage process died, or the host restarted")
        if process:
            await process.kill()
        for name in names:
            try:
                self._crashes.add_orphan(name, await host.storage.seal(name))
            except NoSpace as error:
                log.warning("cannot keep the disk of crashed sandbox %s: %s", sandbox.id, error)
        self._crashes.record(sandbox, crash)
        if host.extension:
            await host.extension.stop(record.name)
        await host.network.detach(record.name)
        return None
