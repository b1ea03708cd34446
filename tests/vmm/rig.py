"""Machines of either VMM on plain files, with nothing of the runtime around them."""

import asyncio
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from aenv_cli.overlaybd import Chain, Layer, LayerWriter
from aenv_cli.runtime.agent import Agent, Identity
from aenv_cli.runtime.boot import find_kernel, prepare_boot_image
from aenv_cli.runtime.network import Link
from aenv_cli.runtime.vmm import Disk, MachineSpec, VmProcess, base
from tests.agent.machines import busybox_tree, make_disk, sh

MEMORY_MB = 256
PATIENCE = 120


async def until(condition, what: str) -> float:
    """Wait for `condition()`, and return how many seconds that took."""
    start = time.monotonic()
    while not condition():
        assert time.monotonic() - start < PATIENCE, f"never saw that {what}"
        await asyncio.sleep(0.1 + (time.monotonic() - start) / 20)
    return time.monotonic() - start


def copy_sparse(source: Path, target: Path) -> Path:
    subprocess.run(["cp", "--sparse=always", source, target], check=True)
    target.chmod(0o666)
    return target


def status_of(pid: int) -> dict[str, str]:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}


@dataclass(frozen=True)
class Saved:
    """A folder with the files `disk`, `memory` and `state`, and the layers that `memory` consists of."""

    folder: Path
    layers: tuple[Path, ...] = ()


class Vm:
    def __init__(self, vmm, spec: MachineSpec, machine, below: tuple[Path, ...]) -> None:
        self.vmm, self.spec, self.machine = vmm, spec, machine
        self.below, self.own = below, []
        self.agent = None

    async def connect(self) -> None:
        self.agent = await Agent.connect(self.machine.dial, timeout=PATIENCE, identity=Identity("box"))

    async def sh(self, script: str) -> str:
        return await sh(self.agent, script)

    async def thaw(self) -> None:
        await self.machine.thaw()
        await self.agent.reconnect()

    async def save(self, *, commit: bool = True) -> Saved:
        """Leave the guest frozen."""
        folder = Path(tempfile.mkdtemp(dir=self.spec.folder.parent))
        await self.machine.freeze()
        with LayerWriter(
            folder / "pages", uuid=str(uuid.uuid4()), parent_uuid=None, size=MEMORY_MB << 20
        ) as pages:
            (folder / "state").write_bytes(await self.machine.save(pages, self.own))
        layers = (*self.below, *self.own, folder / "pages")
        if commit:
            self.machine.commit()
            self.own.append(folder / "pages")
            copy_sparse(self.spec.disks[0].path, folder / "disk")
            with ExitStack() as stack:
                Chain([stack.enter_context(Layer.open(path)) for path in layers]).export(folder / "memory")
            (folder / "memory").chmod(0o666)
        return Saved(folder, layers)

    def abandon(self) -> None:
        """Drop every connection, as the node's death does."""
        self.agent.close()
        self.machine.release()

    async def adopt(self) -> None:
        old = self.machine.process
        self.machine = await self.vmm.adopt(self.spec.folder, VmProcess.find(old.pid, old.started))
        await self.machine.thaw()
        await self.connect()


@asynccontextmanager
async def _running(vm: Vm):
    try:
        await vm.connect()
        yield vm
    finally:
        if vm.agent:
            vm.agent.close()
        await vm.machine.kill()


async def first_snapshot(vmm, parent: Path) -> Saved:
    disk = make_disk(busybox_tree(parent / "tree"))
    spec = MachineSpec(Path(tempfile.mkdtemp(dir=parent)), 1, MEMORY_MB, [Disk(disk)], Link("none"))
    machine = await vmm.boot(spec, prepare_boot_image(find_kernel(), vmm.transport))
    async with _running(Vm(vmm, spec, machine, ())) as vm:
        await vm.agent.setup(network=None)
        await vm.sh("mkdir /ram && mount -t tmpfs ram /ram && echo first > /ram/note && sync")
        return await vm.save()


@asynccontextmanager
async def restored(vmm, saved: Saved, parent: Path, *, disk: Path | None = None, **options):
    folder = Path(tempfile.mkdtemp(dir=parent))
    disk = disk or copy_sparse(saved.folder / "disk", folder.with_suffix(".disk"))
    spec = MachineSpec(folder, 1, MEMORY_MB, [Disk(disk)], Link("none"), **options)
    machine = await base.restore(vmm, spec, saved.folder / "memory", (saved.folder / "state").read_bytes())
    async with _running(Vm(vmm, spec, machine, saved.layers)) as vm:
        yield vm
