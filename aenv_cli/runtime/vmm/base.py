"""What the runtime asks of a hypervisor."""

import socket
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from aenv_cli.observers import Observers
from aenv_cli.overlaybd import LayerWriter
from aenv_cli.registry.manifest import Platform
from aenv_cli.runtime.agent.memory import PageMap
from aenv_cli.runtime.boot import BootImage
from aenv_cli.runtime.network import Link
from aenv_cli.runtime.vmm.process import VmProcess

# `panic=-1` reboots at once, which ends the VMM, so that a guest's panic shows as a crash.
# `lsm` leaves out the security modules that do nothing without a policy, but cost each system call time.
KERNEL_ARGUMENTS = (
    "quiet loglevel=3 panic=-1 cryptomgr.notests audit=0 nowatchdog transparent_hugepage=madvise "
    "rcupdate.rcu_expedited=1 net.ifnames=0 lsm=landlock,lockdown,yama,bpf"
)


@dataclass(frozen=True)
class Disk:
    # A file or a block device.
    path: Path
    read_only: bool = False


@dataclass(frozen=True)
class Rates:
    """What a guest may do in a second, on each disk and in each direction of its network. 0 is no limit."""

    disk_bytes: int = 0
    disk_operations: int = 0
    network_bytes: int = 0


@dataclass(frozen=True)
class MachineSpec:
    # An empty folder, the machine's own until it is killed.
    folder: Path
    cpus: int
    memory_mb: int
    # The first is /dev/vda.
    disks: Sequence[Disk]
    link: Link
    rates: Rates = Rates()
    # Added to the usual ones at a boot.
    kernel_arguments: str = ""


class Machine(Protocol):
    """One running VMM process. It outlives the node unless it is killed."""

    @property
    def process(self) -> VmProcess: ...

    @property
    def on_halt(self) -> Observers[[]]:
        """Told when the console says that the guest has halted. The guest may be making that up."""

    async def dial(self) -> socket.socket:
        """Connect to the guest agent's stream."""

    async def has_written(self, least: int, size: int) -> bool:
        """Estimate cheaply whether the guest has written `least` of its `size` bytes of RAM in this run."""

    async def freeze(self) -> None:
        """Stop the vCPUs and finish the disks' requests."""

    async def thaw(self) -> None:
        """Go on, frozen or not."""

    async def save(
        self, memory: LayerWriter, earlier: Iterable[Path], page_map: PageMap | None = None
    ) -> bytes:
        """Write the frozen guest's changed pages to `memory`, and return its device state.

        `earlier` are the layers that this machine saved and that were committed, oldest first.
        With the guest's `page_map`, its free pages are stored as zeros.
        What a save wrote is written again by the next one, unless `commit` came between them.
        """

    def commit(self) -> None:
        """Learn that the last save is in the catalog."""

    async def kill(self) -> None:
        """End the process, if it runs, and let go of all that the machine holds."""

    def release(self) -> None:
        """Let go of the machine and leave it running, for another node to adopt."""


# Runs a saved guest, given its device state. It is called once.
Load = Callable[[bytes], Awaitable[None]]


class Vmm(Protocol):
    @property
    def platform(self) -> Platform: ...

    @property
    def programs(self) -> Sequence[Path]:
        """The VMM's executable, and any other that starts it."""

    @property
    def transport(self) -> Literal["serial", "vsock"]: ...

    @property
    def early_console(self) -> str:
        """The argument with which a kernel prints from its first line on."""

    @property
    def needs_tap(self) -> bool:
        """Whether a machine needs a TAP device even where it has no network."""

    async def boot(self, spec: MachineSpec, image: BootImage) -> Machine: ...

    async def prepare(self, spec: MachineSpec, memory: Path) -> tuple[Machine, Load]:
        """Start a VMM for a saved guest, which will run on a private, copy-on-write mapping of `memory`.

        Until the load it needs only the sizes of the memory and the disks, whose reads may fail.
        """

    async def adopt(self, folder: Path, process: VmProcess) -> Machine:
        """Take over a machine that an earlier node started."""


async def restore(vmm: Vmm, spec: MachineSpec, memory: Path, device_state: bytes) -> Machine:
    machine, load = await vmm.prepare(spec, memory)
    try:
        await load(device_state)
    except BaseException:
        await machine.kill()
        raise
    return machine
