"""QEMU's smallest machine for each architecture, on KVM or by emulation."""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Literal

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.errors import AenvError, MissingDependency
from aenv_cli.observers import Observers
from aenv_cli.overlaybd import LayerWriter
from aenv_cli.registry.manifest import Platform
from aenv_cli.runtime.agent.memory import PageMap
from aenv_cli.runtime.boot import BootImage
from aenv_cli.runtime.network import GUEST_MAC, USER_NETDEV_OPTIONS
from aenv_cli.runtime.vmm import host, qemu_state
from aenv_cli.runtime.vmm.base import KERNEL_ARGUMENTS, Disk, Load, MachineSpec, Rates
from aenv_cli.runtime.vmm.capture import PrivatePages
from aenv_cli.runtime.vmm.confine import start_confined
from aenv_cli.runtime.vmm.console import Console, last_words
from aenv_cli.runtime.vmm.pagemap import has_written
from aenv_cli.runtime.vmm.process import VmProcess, connect, listen
from aenv_cli.runtime.vmm.qmp import Qmp

_OLDEST = (6, 2)
_STATE_FILE = "device.state"
_SECCOMP = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"


class Qemu:
    transport: Literal["serial"] = "serial"
    needs_tap = False

    def __init__(
        self, program: str, version: str, *, kvm: bool, cpu_model: str, architecture: Architecture = HOST
    ) -> None:
        self._program = program
        self.programs = (Path(program),)
        self._kvm = kvm
        self._board = board = architecture.traits.qemu
        self.early_console = board.early_console
        self._cpu = cpu_model or ("host" if kvm else board.emulated_cpu)
        self.platform = Platform(
            vmm="qemu",
            version=version,
            # The machine's type names no version, so state is good for one release series.
            state_format=".".join(version.split(".")[:2]),
            accelerator=host.accelerator() if kvm else "emulation",
            cpu=host.cpu_identity() if self._cpu == "host" else self._cpu,
            cpu_features=host.cpu_features() if self._cpu == "host" else "",
            architecture=architecture,
        )

    @classmethod
    def find(cls, *, kvm: bool = False, cpu_model: str = "", architecture: Architecture = HOST) -> "Qemu":
        board = architecture.traits.qemu
        hint = f"install it with `sudo apt-get install {board.package}`"
        program = shutil.which(board.program)
        if not program:
            raise MissingDependency(f"{board.program} is not installed", hint=hint)
        banner = _banner(program, os.stat(program).st_mtime_ns)
        found = re.search(r"version ((\d+)\.(\d+)\.\d+)", banner)
        oldest = _OLDEST if kvm or cpu_model else board.oldest_emulator
        if not found or (int(found[2]), int(found[3])) < oldest:
            raise MissingDependency(f"{program} is not QEMU {oldest[0]}.{oldest[1]} or later", hint=hint)
        return cls(program, found[1], kvm=kvm, cpu_model=cpu_model, architecture=architecture)

    async def boot(self, spec: MachineSpec, image: BootImage) -> "QemuMachine":
        usual = (
            f"{self._board.console} {KERNEL_ARGUMENTS} {self.platform.architecture.traits.kernel_arguments}"
        )
        arguments = f"{usual} aenv.transport={self.transport} {spec.kernel_arguments}"
        if not self._kvm:
            arguments += " " + self._board.emulated_arguments.format(tsc_khz=host.tsc_khz())
        with _Inherited() as files:
            options = [
                *("-object", f"memory-backend-ram,id=ram,size={spec.memory_mb}M,reserve=off,merge=off"),
                *("-kernel", files.path(image.kernel), "-initrd", files.path(image.initramfs)),
                *("-append", arguments),
                # A restored guest's neighbour is the same, and announcing itself would slow its first answer.
                # With `announce-rounds=0` at the restore, QEMU 7.2 crashes when the guest resets the card.
                *("-global", "virtio-net-device.guest_announce=off"),
            ]
            return self._launch(spec, files, options)

    async def prepare(self, spec: MachineSpec, memory: Path) -> tuple["QemuMachine", Load]:
        with _Inherited() as files:
            # QEMU sets its machine up and waits for the state. If our end closes first, it exits.
            ours, theirs = socket.socketpair()
            backend = f"id=ram,size={spec.memory_mb}M,mem-path={files.path(memory)},share=off,reserve=off"
            options = [
                *("-object", f"memory-backend-file,{backend},merge=off"),
                *("-global", "migration.send-configuration=off"),
                *("-incoming", f"fd:{files.keep(theirs.detach())}"),
            ]
            with ours:
                machine = self._launch(spec, files, options)
                machine.incoming = socket.socket(fileno=ours.detach())
        return machine, machine.load

    async def adopt(self, folder: Path, process: VmProcess) -> "QemuMachine":
        return QemuMachine(folder, process, self._board.ram_address)

    def _launch(self, spec: MachineSpec, files: "_Inherited", options: list[str]) -> "QemuMachine":
        """Snapshots hold the state of these devices: keep their order, and drop a feature at boot only."""
        machine = self._board.machine_on_kvm if self._kvm else self._board.machine
        argv = [
            *(self._program, "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot"),
            *("-sandbox", _SECCOMP),
            *("-machine", f"{machine},memory-backend=ram"),
            *("-accel", "kvm" if self._kvm else "tcg,tb-size=128", "-cpu", self._cpu),
            *("-smp", str(spec.cpus), "-m", f"{spec.memory_mb}M"),
            *("-global", "virtio-mmio.force-legacy=false"),
            *options,
        ]
        for name in ("qmp", "console", "agent"):
            listener = files.keep(listen(spec.folder / f"{name}.sock").detach())
            argv += ["-chardev", f"socket,id={name},fd={listener},server=on,wait=off"]
        argv += [
            *("-mon", "chardev=qmp,mode=control", "-serial", "chardev:console"),
            *(
                "-device",
                "virtio-serial-device,max_ports=2",
                "-device",
                "virtserialport,chardev=agent,name=aenv",
            ),
            *("-device", "virtio-balloon-device,free-page-reporting=on"),
            *(*_netdevs(spec, files), "-device", f"virtio-net-device,netdev=net,mac={GUEST_MAC}"),
        ]
        for index, disk in enumerate(spec.disks):
            argv += _disk_options(f"disk{index}", disk, spec.rates, files)
            if self._board.needs_slots:
                argv[-1] += f",bus=virtio-mmio-bus.{index}"
        # The user-mode network is QEMU's own sockets, so it has to stay in the host's namespace.
        shares_network = spec.link.kind == "user"
        process = start_confined(
            argv, spec.folder, files.fds, output=_STATE_FILE, host_network=shares_network, kvm=self._kvm
        )
        return QemuMachine(spec.folder, process, self._board.ram_address)


@cache
def _banner(program: str, modified: int) -> str:
    """Choosing a VMM looks for QEMU twice, and asking takes as long as a start."""
    return subprocess.run([program, "--version"], capture_output=True, text=True).stdout


class _Inherited(ExitStack):
    """Descriptors for QEMU to inherit, since its user may not enter the folders that hold the files."""

    def __init__(self) -> None:
        super().__init__()
        self.fds: list[int] = []

    def keep(self, fd: int) -> int:
        self.callback(os.close, fd)
        self.fds.append(fd)
        return fd

    def path(self, path: Path) -> str:
        return f"/proc/self/fd/{self.keep(os.open(path, os.O_PATH))}"


def _disk_options(name: str, disk: Disk, rates: Rates, files: _Inherited) -> list[str]:
    access = "read-only=on" if disk.read_only else "discard=unmap"
    options = []
    if disk.path.is_block_device():
        # QEMU's user may not open the device, even through /proc. The host's page cache is left out.
        modes = (os.O_RDONLY,) if disk.read_only else (os.O_RDONLY, os.O_RDWR)
        fds = [files.keep(os.open(disk.path, mode | os.O_DIRECT)) for mode in modes]
        for fd in fds:
            options += ["-add-fd", f"fd={fd},set={fds[0]}"]
        source = f"host_device,filename=/dev/fdset/{fds[0]},cache.direct=on"
    else:
        source = f"file,filename={files.path(disk.path)}"
    options += ["-blockdev", f"{source},node-name={name},locking=off,{access}"]
    if rates.disk_bytes or rates.disk_operations:
        limits = {"bps-total": rates.disk_bytes, "iops-total": rates.disk_operations}
        options += ["-object", json.dumps({"qom-type": "throttle-group", "id": name, "limits": limits})]
        options += ["-blockdev", f"throttle,node-name=slow-{name},throttle-group={name},file={name},{access}"]
        name = f"slow-{name}"
    return [*options, "-device", f"virtio-blk-device,drive={name},werror=report,rerror=report"]


def _netdevs(spec: MachineSpec, files: _Inherited) -> list[str]:
    """Every guest has the device and a user-mode stack, whose state a snapshot holds, on any link."""
    if spec.link.kind == "tap":
        tap = f"tap,id=net,fd={files.keep(spec.link.open_tap())}"
        return ["-netdev", tap, "-netdev", f"user,id=idle,{USER_NETDEV_OPTIONS},restrict=on"]
    is_open = spec.link.kind == "user" and not spec.link.restricted
    return ["-netdev", f"user,id=net,{USER_NETDEV_OPTIONS},restrict={'off' if is_open else 'on'}"]


class QemuMachine:
    def __init__(self, folder: Path, process: VmProcess, start_of_ram: int) -> None:
        self.process = process
        self.on_halt = Observers[[]]()
        self.incoming: socket.socket | None = None
        self._folder = folder
        self._qmp = Qmp(folder / "qmp.sock")
        self._start_of_ram = start_of_ram
        self._address = 0
        self._pages = PrivatePages(process.pid)
        self._console: Console | None = None
        try:
            self._console = Console(connect(folder / "console.sock").detach(), folder, self.on_halt)
        except OSError:
            return  # QEMU has exited already, which `dial` reports.

    async def load(self, device_state: bytes) -> None:
        assert self.incoming
        with self.incoming as stream, suppress(ConnectionError):  # QEMU has exited, which `dial` reports.
            stream.setblocking(False)
            await asyncio.get_running_loop().sock_sendall(stream, qemu_state.unpack(device_state))

    async def dial(self) -> socket.socket:
        if not self.process.running:
            self.release()
            raise AenvError(f"QEMU has exited: {last_words(self._folder)}", hint="run `aenv doctor`")
        return connect(self._folder / "agent.sock")

    async def _ram_address(self) -> int:
        if not self._address:
            command = f"gpa2hva {self._start_of_ram}"
            backend = await self._qmp.call("human-monitor-command", {"command-line": command})
            self._address = int(backend.split()[-1], 16)
        return self._address

    async def has_written(self, least: int, size: int) -> bool:
        return has_written(self.process.pid, await self._ram_address(), size, least)

    async def freeze(self) -> None:
        await self._qmp.call("stop")

    async def thaw(self) -> None:
        await self._qmp.call("cont")

    async def save(
        self, memory: LayerWriter, earlier: Iterable[Path], page_map: PageMap | None = None
    ) -> bytes:
        await self._qmp.call("xen-save-devices-state", {"filename": _STATE_FILE, "live": False})
        address = await self._ram_address()
        await asyncio.to_thread(self._pages.save, address, memory, earlier, page_map)
        # The kernel shows a process that has just died as having written no page, and reports no error.
        await self._qmp.call("query-status")
        return qemu_state.pack((self._folder / _STATE_FILE).read_bytes())

    def commit(self) -> None:
        self._pages.commit()

    async def kill(self) -> None:
        await self.process.kill()
        self.release()

    def release(self) -> None:
        if self.incoming:
            self.incoming.close()
        self._qmp.close()
        self.process.release()
        if self._console:
            self._console.close()
