"""One run of a guest, from its boot or restore to its end. Its launch is the one restore path."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from enum import StrEnum

from aenv_cli.errors import AenvError, GuestUnresponsive, NotFound
from aenv_cli.registry.manifest import LayerChain, Manifest, Prefetch, Run
from aenv_cli.runtime.agent import Agent, GuestNetwork, Identity, Op
from aenv_cli.runtime.extension import Launch
from aenv_cli.runtime.folders import Share, SharedFolders, seed
from aenv_cli.runtime.machine.drives import boot_mounts, flush_volumes, has_writable_volumes, mount_volumes
from aenv_cli.runtime.machine.merges import Merges
from aenv_cli.runtime.machine.outages import StoreWatch
from aenv_cli.runtime.machine.resources import MachineResources
from aenv_cli.runtime.machine.services import HostServices
from aenv_cli.runtime.machine.standby import Standby
from aenv_cli.runtime.network import GATEWAY, GUEST_ADDRESS, GUEST_PREFIX, NAMESERVER, EgressRules, Peering
from aenv_cli.runtime.records import MachineRecord, new_id
from aenv_cli.runtime.tasks import in_background
from aenv_cli.runtime.vmm import Disk, Machine, Vmm, VmProcess, check_restorable
from aenv_cli.runtime.vmm.console import CONSOLE_LOG, last_words, read_log

log = logging.getLogger(__name__)

# A first answer can wait on a lazy layer whose store is away, which the storage process bounds.
ANSWER_TIMEOUT = 150
_CONSOLE_TAIL = 8192
_THAW_RETRY_SECONDS = 1
# On a busy host QEMU 7.2's emulator now and then makes a sound guest panic: it garbles the CPU's flags in a
# restore, and several vCPUs can take a fatal exception in their boot.
_EMULATED_RETRIES = 4


class Ending(StrEnum):
    """Why a sandbox's machine has gone."""

    PAUSED = "paused"
    ROLLED_BACK = "rolled back"
    STOPPED = "stopped"
    REMOVED = "removed"
    CRASHED = "crashed"


class Instance:
    record: MachineRecord

    def __init__(
        self, host: HostServices, manifest: Manifest, resources: MachineResources, hostname: str
    ) -> None:
        self.host = host
        self._resources = resources
        self.storage, self.name, self.folder = resources.storage, resources.name, resources.folder
        # The last state that was restored or committed.
        self.manifest = manifest
        self._identity = Identity(hostname)
        self._agent: Agent | None = None
        self._connecting = asyncio.Lock()
        # Compaction and gc may drop layers from the catalog that this machine's next snapshot still lists.
        self._hold(*manifest.chains)
        # The memory layers that the VMM has mapped.
        self.restored_layers = manifest.frozen.memory.layers if manifest.frozen else ()
        # Whether its snapshots are worth trimming.
        self.has_written_much = False
        self.peering = Peering()
        # What the guest has been given of that, and whether its agent is too old to take it.
        self.private_addresses = manifest.frozen.private_addresses if manifest.frozen else ()
        self.lacks_private_addresses = False
        self.folders: SharedFolders | None = None
        self._merges = Merges()
        self.ending: Ending | None = None
        self.stores = StoreWatch(self.storage, resources.attachments, host.urgency)
        # Held until the guest is thawed, which may be long after a capture's caller has given up.
        self.capturing = asyncio.Lock()

    @property
    def hostname(self) -> str:
        return self._identity.hostname

    @property
    def vmm(self) -> Vmm:
        return self.host.vmm_for(self.manifest.architecture)

    @property
    def machine(self) -> Machine:
        return self._resources.machine

    @classmethod
    async def launch(
        cls,
        host: HostServices,
        manifest: Manifest,
        *,
        hostname: str,
        egress: EgressRules,
        label: str = "",
        recording: bool = False,
        standby: Standby | None = None,
        announced: Launch | None = None,
        peering: Peering | None = None,
        shares: Sequence[Share] = (),
    ) -> "Instance":
        """Restore a snapshot, or boot it if it has no memory. Return once a command can run.

        A `standby` must have the snapshot's spec, and is used up whatever happens.
        `announced` is for the extension, and rules out a standby.
        """
        platform = host.vmm_for(manifest.architecture).platform
        manifest.check_is_one_machine(label or manifest.id)
        is_fragile = platform.accelerator == "emulation" and (manifest.frozen or manifest.cpus > 1)
        retries = _EMULATED_RETRIES if is_fragile else 0
        sign = "Kernel panic" if manifest.frozen else "Kernel panic - not syncing: Fatal exception"
        while True:
            resources = standby.resources if standby else _resources_for(host, manifest, new_id())
            instance = cls(host, manifest, resources, hostname)
            instance.peering = peering or instance.peering
            instance._share(shares)
            try:
                if instance.folders:
                    await instance.folders.check()
                if manifest.frozen:
                    check_restorable(label or manifest.id, manifest.frozen.platform, platform)
                await instance.stores.run(
                    instance._launch(egress, recording, standby, announced), hostname, is_capture=False
                )
                return instance
            except BaseException as error:
                console = instance._console_tail()
                await instance.destroy()
                if console:
                    log.warning("a machine did not start, and its console ends with: %s", console)
                if not (retries and isinstance(error, AenvError) and sign in console):
                    raise
                standby, retries = None, retries - 1

    def _share(self, shares: Sequence[Share]) -> None:
        self.folders = SharedFolders(shares, self.folder, self.agent) if shares else None

    def _console_tail(self) -> str:
        try:
            return read_log(self.folder / CONSOLE_LOG, _CONSOLE_TAIL).decode(errors="replace")
        except OSError:
            return ""

    @classmethod
    async def adopt(
        cls,
        host: HostServices,
        manifest: Manifest,
        record: MachineRecord,
        process: VmProcess,
        *,
        hostname: str,
        shares: Sequence[Share] = (),
    ) -> "Instance":
        instance = cls(host, manifest, _resources_for(host, manifest, record.name), hostname)
        instance.record = record
        attached = await host.storage.attachments()
        instance._hold(*(chain for name, chain in attached.items() if name.startswith(record.name)))
        memory = attached.get(instance._resources.memory_name)
        instance.restored_layers = memory.layers if memory else ()
        await instance._resources.own(await instance.vmm.adopt(instance.folder, process))
        instance._share(shares)
        in_background(instance._thaw_after_adoption(), f"wake machine {record.name}")
        return instance

    async def _thaw_after_adoption(self) -> None:
        """The last node may have died in the middle of a snapshot."""
        async with self.capturing:
            await self._thaw_machine()
        if self.folders:
            self.folders.stay_connected()

    async def _launch(
        self, egress: EgressRules, recording: bool, standby: Standby | None, announced: Launch | None
    ) -> None:
        frozen = self.manifest.frozen
        self._prefetch()
        if standby and frozen:
            if standby.spec.memory:
                await self._attach_disks()
            else:
                memory = self.storage.attach_memory(self._resources.memory_name, frozen.memory)
                await asyncio.gather(self._attach_disks(), memory)
            await self._link_to_peers()
            await standby.load(frozen.device_state)
        else:
            await self._start_vmm(egress, recording, announced)
        self.record = MachineRecord(
            name=self.name,
            pid=self.machine.process.pid,
            started=self.machine.process.started,
            platform=self.vmm.platform,
        )
        try:
            seeds = self.folders and self.folders.unseeded
            await (self.agent() if frozen and not (frozen.awaits_volumes or seeds) else self._mount_all())
            if self.private_addresses != tuple(map(str, self.peering.addresses)):
                await self._give_private_addresses()
        except GuestUnresponsive as error:
            message = f"{error}: {last_words(self.folder)}"
            raise GuestUnresponsive(message, hint=error.hint, cause="start_failed") from None

    async def _start_vmm(self, egress: EgressRules, recording: bool, announced: Launch | None) -> None:
        host, resources, frozen = self.host, self._resources, self.manifest.frozen
        link = await resources.open(self.vmm, egress, frozen.learnt_addresses if frozen else None)
        await self._link_to_peers()
        spec = resources.machine_spec(await self._attach_disks(), link)
        if announced:
            added = (
                await host.extension.start(self.name, announced, boots=not frozen) if host.extension else ""
            )
            spec = replace(spec, kernel_arguments=f"{announced.boot_args} {added}".strip())
        if recording:
            await self.storage.record(resources.disk_names[0])
        if not frozen:
            await resources.own(await self.vmm.boot(spec, await host.boot_image(self.manifest.architecture)))
            return
        memory = await self.storage.attach_memory(resources.memory_name, frozen.memory, private=recording)
        if recording:
            await self.storage.record(resources.memory_name)
        machine, load = await self.vmm.prepare(spec, memory)
        await resources.own(machine)
        await load(frozen.device_state)

    async def _attach_disks(self) -> list[Disk]:
        manifest, limit = self.manifest, self.host.write_limit
        chains = [(manifest.disk, False), *((drive.volume, drive.read_only) for drive in manifest.drives)]
        return [
            Disk(await self.storage.attach_disk(name, chain, max_bytes=limit, read_only=read_only), read_only)
            for name, (chain, read_only) in zip(self._resources.disk_names, chains, strict=True)
        ]

    async def join(self, peering: Peering) -> None:
        """Put a running guest on exactly these private networks."""
        self.peering = peering
        await self.host.network.join(self.name, peering)
        await self._give_private_addresses()

    async def _link_to_peers(self) -> None:
        """Before the guest runs, so that its first look-up of a peer's name is answered."""
        if self.peering.endpoints:
            await self.host.network.join(self.name, self.peering)

    async def _give_private_addresses(self) -> None:
        agent, addresses = await self.agent(), self.peering.addresses
        self.lacks_private_addresses = not agent.supports(Op.PRIVATE_ADDRESSES)
        if not self.lacks_private_addresses:
            await agent.set_private_addresses(addresses, GATEWAY)
            self.private_addresses = tuple(map(str, addresses))

    def _prefetch(self) -> None:
        manifest = self.manifest
        wanted = [(manifest.disk, manifest.boot_reads)]
        if frozen := manifest.frozen:
            hint = frozen.prefetch or Prefetch()
            wanted = [(frozen.memory, hint.memory), (manifest.disk, hint.disk)]
        for chain, ranges in wanted:
            if ranges and not all(map(self.host.layers.is_local, chain.layers)):
                in_background(self.storage.prefetch(chain, ranges), "prefetch a snapshot's working set")

    async def recorded(self) -> Prefetch:
        """Return what has been read since a launch with `recording`."""
        memory = await self.storage.recorded(self._resources.memory_name) if self.manifest.frozen else ()
        disk = await self.storage.recorded(self._resources.disk_names[0])
        return Prefetch(disk=tuple(disk), memory=tuple(memory))

    async def note_boot_reads(self) -> None:
        """Give the next snapshot what has been read of the disk so far, as a hint for later boots."""
        self.manifest = self.manifest.model_copy(update={"boot_reads": (await self.recorded()).disk})

    async def rename(self, hostname: str) -> None:
        self._identity = Identity(hostname)
        await (await self.agent()).refresh(self._identity)

    def learn_merge(self, run: Run, merged: str) -> None:
        """Follow a merge in the snapshot that this machine last restored or committed."""
        self._merges.add(run, merged)
        self.manifest = self.compacted(self.manifest)
        for name, disk in zip(self._resources.disk_names, self.manifest.chains, strict=False):
            if merged in disk.layers:
                self._resources.lease.hold(merged)
                in_background(self._let_go(name, run, merged), f"put a merged layer under {name}")

    async def _let_go(self, name: str, run: Run, merged: str) -> None:
        with contextlib.suppress(NotFound):  # The machine has ended meanwhile.
            # If an earlier node died in the middle of a merge, the disk's layers are not the manifest's.
            disk = await self.storage.follow_merge(name, run, merged)
            self._resources.lease.release(set(run) - {*disk.layers, *self.manifest.layers})

    async def _set_up(self) -> None:
        self._agent = await Agent.connect(self.machine.dial, timeout=ANSWER_TIMEOUT)
        network = GuestNetwork(GUEST_ADDRESS, GUEST_PREFIX, GATEWAY, NAMESERVER)
        await self._agent.refresh(self._identity)
        await self._agent.setup(drives=boot_mounts(self.manifest), network=network, init=self.manifest.init)

    async def _mount_all(self) -> None:
        """For a guest that has no volume and no shared folder yet. Either may lie within the other."""
        if self.manifest.frozen:
            self._agent = await Agent.connect(
                self.machine.dial, timeout=ANSWER_TIMEOUT, identity=self._identity
            )
        else:
            await self._set_up()
        for share in self.folders.unseeded if self.folders else ():  # While no mount covers the image.
            await seed((await self.agent()).files, share, self.host.home.folders)
        await self.mount_volumes()
        if self.folders:
            await self.folders.serve(await self.agent())
            for share in self.folders.shares:
                await self.mount_volumes(below=share.target)

    async def mount_volumes(self, below: str = "") -> None:
        """With `below`, mount again those that a mount at that path has covered."""
        await mount_volumes(await self.agent(), self.manifest, below)

    async def flush_volumes(self, *, empty_journal: bool) -> None:
        """A guest that fails to must not keep its sandbox from being saved or removed."""
        if has_writable_volumes(self.manifest):
            try:
                await flush_volumes(await self.agent(), self.manifest, empty_journal=empty_journal)
            except (AenvError, TimeoutError) as error:
                log.warning(
                    "%s has not flushed its volumes: %s", self.hostname, str(error) or "it is too slow"
                )

    def hold_disks(self, layers_by_disk: Mapping[str, Iterable[str]]) -> None:
        for name in self._resources.disk_names:
            self._resources.lease.hold_all(layers_by_disk.get(name, ()))

    def _hold(self, *chains: LayerChain) -> None:
        for chain in chains:
            self._resources.lease.hold_all(chain.layers)

    async def agent(self) -> Agent:
        """Return the link to the guest, made anew after an adoption or after the last one failed."""
        async with self._connecting:
            if self._agent is None or self._agent.closed:
                self._agent = await Agent.connect(
                    self.machine.dial,
                    timeout=ANSWER_TIMEOUT,
                    identity=self._identity,
                    serve_folders=self.folders.serve if self.folders else None,
                )
            return self._agent

    async def seal_disks(self) -> list[LayerChain]:
        disks = []
        for name in self._resources.disk_names:
            disks.append(await self.storage.seal(name))
            self._hold(self._merges.apply(disks[-1]))
        return [self._merges.apply(disk) for disk in disks]

    def compacted(self, manifest: Manifest) -> Manifest:
        """Return a manifest of this machine with the compactions that have happened since its start."""
        return manifest.map_chains(self._merges.apply)

    def rebase(self, manifest: Manifest) -> None:
        """Learn that the machine's last save is in the catalog, under this manifest."""
        self.machine.commit()
        self.manifest = manifest

    async def settle_output(self, *, hold: bool) -> None:
        """Put into the guest how far its commands have been read. With `hold`, that stands until a thaw.

        Changes to its shared folders wait for the thaw in any case.
        """
        if self._agent and not self._agent.closed:
            await self._agent.settle(hold=hold)
        if self.folders:
            await self.folders.hold()

    async def thaw(self) -> None:
        if self._agent:
            self._agent.release()
        if self.folders:
            self.folders.release()
        await self._thaw_machine()
        if self._agent and not self._agent.closed:
            in_background(self._catch_up(self._agent), f"set the clock of machine {self.name}")

    async def _thaw_machine(self) -> None:
        """A VMM may not answer while a read waits, and a guest that is left frozen stays so for good."""
        while True:
            try:
                return await self.machine.thaw()
            except AenvError:
                if not (self.machine.process.running and await self.stores.longest_wait()):
                    raise
            await asyncio.sleep(_THAW_RETRY_SECONDS)

    async def _catch_up(self, agent: Agent) -> None:
        with contextlib.suppress(GuestUnresponsive):
            if self.vmm.transport == "vsock":
                await agent.reconnect()  # A snapshot resets every vsock connection.
            await agent.refresh(self._identity)  # The guest's clock stood still meanwhile.

    async def destroy(self, ending: Ending | None = None) -> None:
        self.ending = ending
        if self.folders:
            self.folders.close()
        if self._agent:
            self._agent.close()
        await self._resources.close()


def _resources_for(host: HostServices, manifest: Manifest, name: str) -> MachineResources:
    return MachineResources(
        host, name, cpus=manifest.cpus, memory_mb=manifest.memory_mb, drives=len(manifest.drives)
    )
