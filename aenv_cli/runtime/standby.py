"""A VMM that is started ahead of need and runs no guest yet. A restore only has to hand it the state."""

from dataclasses import dataclass
from typing import Self

from aenv_cli.registry.manifest import Manifest, Volume
from aenv_cli.runtime.berth import Berth
from aenv_cli.runtime.host import Host
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.records import new_id
from aenv_cli.runtime.vmm import Disk, Load


@dataclass(frozen=True)
class Shape:
    """What a VMM must know when it starts."""

    cpus: int
    memory_mb: int
    disk_bytes: int
    egress: EgressRules
    # Machines share a page cache only if they map one file, and a VMM maps its file at once.
    # None is a file that is filled later, for memory that no other machine has.
    memory: Volume | None

    @classmethod
    def of(cls, manifest: Manifest, egress: EgressRules, *, shared: bool) -> Self | None:
        """Return None for a snapshot that no standby can take."""
        frozen = manifest.frozen
        if not frozen or manifest.drives or frozen.learnt_addresses:
            return None
        memory = frozen.memory if shared else None
        return cls(manifest.cpus, manifest.memory_mb, manifest.disk.size, egress, memory)


@dataclass(frozen=True)
class Standby:
    shape: Shape
    berth: Berth
    load: Load

    @classmethod
    async def make(cls, host: Host, shape: Shape) -> Self:
        berth = Berth(host, new_id(), cpus=shape.cpus, memory_mb=shape.memory_mb)
        try:
            link = await berth.open(shape.egress)
            disk = await berth.storage.reserve_disk(berth.disk_names[0], shape.disk_bytes, host.write_limit)
            if shape.memory:
                berth.lease.hold_all(shape.memory.layers)
                memory = await berth.storage.attach_memory(berth.memory_name, shape.memory)
            else:
                memory = await berth.storage.reserve_memory(berth.memory_name, shape.memory_mb << 20)
            machine, load = await host.vmm.prepare(berth.spec([Disk(disk)], link), memory)
            await berth.own(machine)
        except BaseException:
            await berth.close()
            raise
        return cls(shape, berth, load)

    @property
    def is_alive(self) -> bool:
        return self.berth.storage.alive and self.berth.machine.process.running

    async def destroy(self) -> None:
        await self.berth.close()
