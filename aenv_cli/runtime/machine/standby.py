"""A VMM that is started ahead of need and runs no guest yet. A restore only has to hand it the state."""

from dataclasses import dataclass
from typing import Self

from aenv_cli.architectures import Architecture
from aenv_cli.registry.manifest import LayerChain, Manifest
from aenv_cli.runtime.machine.drives import VOLUME_DRIVE_BYTES
from aenv_cli.runtime.machine.resources import MachineResources
from aenv_cli.runtime.machine.services import HostServices
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.records import new_id
from aenv_cli.runtime.vmm import Disk, Load


@dataclass(frozen=True)
class StandbySpec:
    """What a VMM must know when it starts."""

    architecture: Architecture
    cpus: int
    memory_mb: int
    disk_bytes: int
    egress: EgressRules
    # Machines share a page cache only if they map one file, and a VMM maps its file at once.
    # None is a file that is filled later, for memory that no other machine has.
    memory: LayerChain | None
    volumes: int = 0

    @classmethod
    def of(cls, manifest: Manifest, egress: EgressRules, *, shared: bool) -> Self | None:
        """Return None for a snapshot that no standby can take."""
        frozen = manifest.frozen
        if not frozen or not all(drive.holds for drive in manifest.drives) or frozen.learnt_addresses:
            return None
        memory = frozen.memory if shared else None
        return cls(
            manifest.architecture,
            manifest.cpus,
            manifest.memory_mb,
            manifest.disk.size,
            egress,
            memory,
            len(manifest.drives),
        )


@dataclass(frozen=True)
class Standby:
    spec: StandbySpec
    resources: MachineResources
    load: Load

    @classmethod
    async def make(cls, host: HostServices, spec: StandbySpec) -> Self:
        vmm = host.vmm_for(spec.architecture)
        resources = MachineResources(
            host, new_id(), cpus=spec.cpus, memory_mb=spec.memory_mb, drives=spec.volumes
        )
        try:
            link = await resources.open(vmm, spec.egress)
            sizes = [spec.disk_bytes, *[VOLUME_DRIVE_BYTES] * spec.volumes]
            disks = [
                Disk(await resources.storage.reserve_disk(name, size, host.write_limit))
                for name, size in zip(resources.disk_names, sizes, strict=True)
            ]
            if spec.memory:
                resources.lease.hold_all(spec.memory.layers)
                memory = await resources.storage.attach_memory(resources.memory_name, spec.memory)
            else:
                memory = await resources.storage.reserve_memory(resources.memory_name, spec.memory_mb << 20)
            machine, load = await vmm.prepare(resources.machine_spec(disks, link), memory)
            await resources.own(machine)
        except BaseException:
            await resources.close()
            raise
        return cls(spec, resources, load)

    @property
    def is_alive(self) -> bool:
        return self.resources.storage.alive and self.resources.machine.process.running

    async def destroy(self) -> None:
        await self.resources.close()
