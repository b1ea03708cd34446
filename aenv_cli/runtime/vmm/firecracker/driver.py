"""Finding Firecracker, and starting machines on it."""

import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from aenv_cli.architectures import HOST
from aenv_cli.config import Settings
from aenv_cli.errors import AenvError, InvalidInput, LimitExceeded, MissingDependency
from aenv_cli.files import read_text
from aenv_cli.registry.manifest import Platform
from aenv_cli.runtime.boot import BootImage
from aenv_cli.runtime.network import GUEST_MAC, TAP_NAME
from aenv_cli.runtime.vmm import host
from aenv_cli.runtime.vmm.base import KERNEL_ARGUMENTS, Disk, Load, MachineSpec
from aenv_cli.runtime.vmm.firecracker.api import Refused
from aenv_cli.runtime.vmm.firecracker.jail import SAVED_STATE, VSOCK, Launch, unprivileged_obstacle
from aenv_cli.runtime.vmm.firecracker.machine import CONSOLE_PIPE, FirecrackerMachine
from aenv_cli.runtime.vmm.firecracker.release import installed_release
from aenv_cli.runtime.vmm.process import VmProcess

MAX_CPUS = 32
OLDEST = (1, 15)
# 1.16.0 and 1.16.1 each mend a race in the reset of vsock that follows a snapshot.
SOUND_VSOCK = (1, 16, 1)
STATIC_TEMPLATES = HOST.traits.firecracker_templates
_GET_IT = "run `aenv doctor --fix`, or set AENV_FIRECRACKER to the program's path"
_VERSION_SECONDS = 30
_ARGUMENTS = f"console=ttyS0 {KERNEL_ARGUMENTS} {HOST.traits.kernel_arguments}"

Request = tuple[str, str, Mapping[str, object]]
# Its log shares the console, and has told us by then that the API listens.
_ERRORS_ONLY: Request = ("PUT", "/logger", {"level": "Error"})


class Firecracker:
    transport: Literal["vsock"] = "vsock"
    early_console = HOST.traits.firecracker_early_console
    needs_tap = True

    def __init__(self, program: Path, *, jailer: Path | None = None, cpu_template: str = "") -> None:
        self.program = program
        self.jailer = jailer
        self.programs = (program, jailer) if jailer else (program,)
        version = _ask_version(program, "--version")
        self.version = tuple(map(int, version.split(".")))
        if self.version < OLDEST:
            raise MissingDependency(
                f"{program} is Firecracker {version}, and before {OLDEST[0]}.{OLDEST[1]} its diff "
                "snapshots corrupt guests with more than 3 GiB of memory",
                hint=_GET_IT,
            )
        self._template = _read_template(cpu_template)
        self.platform = Platform(
            vmm="firecracker",
            version=version,
            state_format=_ask_version(program, "--snapshot-version").partition(".")[0],
            accelerator=host.accelerator(),
            cpu=_cpu_name(self._template),
            cpu_features=host.cpu_features() if self._template is None else "",
            architecture=HOST,
        )

    @classmethod
    def find(cls, settings: Settings) -> "Firecracker":
        """Take the configured program, else the downloaded release, else the one on PATH."""
        setting = (settings.pvm_firecracker if host.is_pvm() else "") or settings.firecracker
        found = shutil.which(os.path.expanduser(setting or installed_release() or "firecracker"))
        if not found:
            missing = f"there is no program at {setting}" if setting else "Firecracker is not installed"
            raise MissingDependency(missing, hint=_GET_IT)
        if os.geteuid() and (obstacle := unprivileged_obstacle()):
            allow = f"`sudo sysctl {host.USERNS_RESTRICTION}=0`, or " if host.restricts_userns() else ""
            raise MissingDependency(
                f"without root Firecracker needs user namespaces, which this host restricts ({obstacle})",
                hint=f"run {allow}the node as root, or set AENV_VMM=qemu",
            )
        program = Path(found).resolve()
        jailer = _jailer_beside(Path(found).absolute(), program) if settings.jailer else None
        return cls(program, jailer=None if os.geteuid() else jailer, cpu_template=settings.cpu_template)

    async def boot(self, spec: MachineSpec, image: BootImage) -> FirecrackerMachine:
        if spec.cpus > MAX_CPUS:
            raise LimitExceeded(f"Firecracker gives a guest at most {MAX_CPUS} CPUs", hint="ask for fewer")
        size = {"vcpu_count": spec.cpus, "mem_size_mib": spec.memory_mb, "track_dirty_pages": True}
        named = {"cpu_template": self._template} if isinstance(self._template, str) else {}
        arguments = f"{_ARGUMENTS} aenv.transport={self.transport} {spec.kernel_arguments}".strip()
        source = {"kernel_image_path": "kernel", "initrd_path": "initramfs", "boot_args": arguments}
        requests: list[Request] = [("PUT", "/machine-config", size | named)]
        if isinstance(self._template, dict):
            requests.append(("PUT", "/cpu-config", self._template))
        for name, disk in _disks(spec).items():
            drive = {"drive_id": name, "path_on_host": name, "is_read_only": disk.read_only}
            # A root device would add root= to the kernel's arguments. The agent mounts the disks.
            requests.append(
                ("PUT", f"/drives/{name}", drive | {"is_root_device": False, "cache_type": "Writeback"})
            )
        interface = {"iface_id": "eth0", "host_dev_name": TAP_NAME, "guest_mac": GUEST_MAC}
        requests += [
            ("PUT", "/boot-source", source),
            ("PUT", "/network-interfaces/eth0", interface),
            ("PUT", "/vsock", {"guest_cid": 3, "uds_path": VSOCK}),
            ("PUT", "/entropy", {}),
            ("PUT", "/balloon", {"amount_mib": 0, "deflate_on_oom": True, "free_page_reporting": True}),
            ("PUT", "/actions", {"action_type": "InstanceStart"}),
        ]
        files = {"kernel": Disk(image.kernel, True), "initramfs": Disk(image.initramfs, True)}
        machine = await self._start(spec, files)
        await _configure(machine, [*requests, *_rate_requests(spec)])
        return machine

    async def prepare(self, spec: MachineSpec, memory: Path) -> tuple[FirecrackerMachine, Load]:
        machine = await self._start(spec, {"memory": Disk(memory, read_only=True)})
        snapshot = {
            "snapshot_path": SAVED_STATE,
            "mem_backend": {"backend_type": "File", "backend_path": "memory"},
            "track_dirty_pages": True,
            "resume_vm": True,
        }

        async def load(device_state: bytes) -> None:
            await machine.put_state(device_state)
            try:
                await _configure(machine, [("PUT", "/snapshot/load", snapshot), *_rate_requests(spec)])
            except Refused as error:
                hint = "`aenv start --cold` boots from a snapshot's disk"
                raise AenvError(error.message, hint=hint) from None

        return machine, load

    async def adopt(self, folder: Path, process: VmProcess) -> FirecrackerMachine:
        return FirecrackerMachine(folder, process)

    async def _start(self, spec: MachineSpec, files: dict[str, Disk]) -> FirecrackerMachine:
        os.mkfifo(spec.folder / CONSOLE_PIPE, 0o600)
        # As a reader too, Firecracker keeps the pipe and its content while no node runs.
        with open(os.open(spec.folder / CONSOLE_PIPE, os.O_RDWR | os.O_NONBLOCK), "wb") as console:
            process = Launch(self.program, self.jailer, spec, files | _disks(spec), console.fileno()).start()
        try:
            machine = FirecrackerMachine(spec.folder, process)
        except OSError:
            await process.kill()
            raise
        try:
            await machine.wait_for_api()
        except BaseException:
            await machine.kill()
            raise
        await _configure(machine, [_ERRORS_ONLY])
        return machine


async def _configure(machine: FirecrackerMachine, requests: Sequence[Request]) -> None:
    """A failure ends the machine."""
    try:
        for request in requests:
            await machine.api.call(*request)
    except BaseException as error:
        try:
            if isinstance(error, AenvError) and not isinstance(error, Refused):
                await machine.explain_exit()
        finally:
            await machine.kill()
        raise


def _disks(spec: MachineSpec) -> dict[str, Disk]:
    return {f"drive{index}": disk for index, disk in enumerate(spec.disks)}


def _rate_requests(spec: MachineSpec) -> list[Request]:
    """A snapshot carries the limits of the node that made it, so ours are set even where there are none."""

    def limiter(bytes_per_second: int, operations_per_second: int = 0) -> dict[str, object]:
        sizes = {"bandwidth": bytes_per_second, "ops": operations_per_second}
        return {name: {"size": size, "refill_time": 1000} for name, size in sizes.items()}

    rates = spec.rates
    disk, network = limiter(rates.disk_bytes, rates.disk_operations), limiter(rates.network_bytes)
    interface = {"iface_id": "eth0", "rx_rate_limiter": network, "tx_rate_limiter": network}
    return [
        *(("PATCH", f"/drives/{name}", {"drive_id": name, "rate_limiter": disk}) for name in _disks(spec)),
        ("PATCH", "/network-interfaces/eth0", interface),
    ]


def _ask_version(program: Path, flag: str) -> str:
    try:
        answer = subprocess.run(
            [program, flag], stdin=subprocess.DEVNULL, capture_output=True, timeout=_VERSION_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MissingDependency(f"cannot run {program}: {error}", hint=_GET_IT) from None
    if found := re.search(rb"^(?:Firecracker )?v(\d+\.\d+\.\d+)", answer, re.MULTILINE):
        return found[1].decode()
    raise MissingDependency(f"{program} is not Firecracker: {flag} gives no version", hint=_GET_IT)


def _jailer_beside(*programs: Path) -> Path | None:
    """A release names them firecracker-VERSION-ARCH and jailer-VERSION-ARCH."""
    for program in programs:
        for name in (program.name.replace("firecracker", "jailer"), "jailer"):
            if name != program.name and shutil.which(program.with_name(name)):
                return program.with_name(name)
    return None


def _read_template(setting: str) -> str | dict[str, object] | None:
    if not setting or setting.upper() in STATIC_TEMPLATES:
        return setting.upper() or None
    hint = f"cpu_template is one of {', '.join(STATIC_TEMPLATES)}, or the path of a template in JSON"
    try:
        template = json.loads(read_text(Path(setting).expanduser()))
    except InvalidInput as error:
        raise InvalidInput(error.message, hint=hint) from None
    except ValueError as error:
        raise InvalidInput(f"{setting} is not JSON: {error}", hint=hint) from None
    if not isinstance(template, dict):
        raise InvalidInput(f"{setting} does not hold a JSON object", hint=hint)
    return template


def _cpu_name(template: str | dict[str, object] | None) -> str:
    if template is None:
        return host.cpu_identity()
    if isinstance(template, dict):
        template = hashlib.sha256(json.dumps(template, sort_keys=True).encode()).hexdigest()[:12]
    return f"{host.cpu_vendor()} template {template}"
