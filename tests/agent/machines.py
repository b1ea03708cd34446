"""Real guests with nothing of the runtime around them: QEMU, a busybox disk and the agent."""

import asyncio
import shutil
import subprocess
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

from aenv_cli.overlaybd import Chain, Layer, LayerWriter
from aenv_cli.runtime.agent import Agent, Command, Identity
from aenv_cli.runtime.boot import find_kernel, prepare_boot_image
from aenv_cli.runtime.network import Link
from aenv_cli.runtime.vmm import Disk, MachineSpec
from aenv_cli.runtime.vmm.base import restore as restore_machine
from aenv_cli.runtime.vmm.qemu import Qemu

MEMORY_MB = 256
TIMEOUT = 90
# Saved as an editor on Windows would.
PASSWD = (
    "\ufeffroot:x:0:0:root:/root:/bin/sh\r\n# no:x:7:7\r\nuser:x:1000:1000::/home/user:/bin/ash\r\n"
    "nobody:x:65534:65534::/nonexistent:/bin/false"
)
GROUP = "root:x:0:\nuser:x:1000:\nstaff:x:50:other,user\naudio:x:29:username\n"


def make_disk(tree: Path) -> Path:
    disk = tree.with_suffix(".ext4")
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", tree, disk, "512M"], check=True, capture_output=True)
    disk.chmod(0o666)
    return disk


def busybox_tree(tree: Path) -> Path:
    for folder in ("bin", "etc", "root", "home/user", "run/shipped"):
        (tree / folder).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), tree / "bin/busybox")
    for applet in set(subprocess.check_output(["busybox", "--list"], text=True).split()) - {"busybox"}:
        (tree / "bin" / applet).symlink_to("busybox")
    (tree / "etc/passwd").write_text(PASSWD, encoding="utf-8")
    (tree / "etc/group").write_text(GROUP)
    (tree / "etc/resolv.conf").symlink_to("../run/systemd/resolve/stub-resolv.conf")
    return tree


def shell(script: str, **options) -> Command:
    return Command(["sh", "-c", script], **options)


async def sh(agent: Agent, script: str, **options) -> str:
    done = await agent.run(shell(script, **options))
    assert done.exit_code == 0, done
    return done.stdout.decode().strip()


async def eventually(agent: Agent, condition: str) -> None:
    await sh(agent, f"for i in $(seq 300); do {condition} && exit; sleep 0.1; done; exit 1")


async def read_until(process, ending: bytes) -> bytes:
    seen = b""
    async for output in process:
        seen += output.data
        if ending in seen:
            return seen
    raise AssertionError(f"{ending!r} is not in {seen!r}")


async def read_all(process) -> bytes:
    return b"".join([output.data async for output in process])


def _copy(source: Path, target: Path) -> Path:
    subprocess.run(["cp", "--sparse=always", "--preserve=mode", source, target], check=True)
    return target


@dataclass
class Snapshot:
    folder: Path
    device_state: bytes

    async def restore(self) -> "Guest":
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        disk = await asyncio.to_thread(_copy, self.folder / "disk", folder / "disk")
        spec = MachineSpec(folder, 1, MEMORY_MB, [Disk(disk)], Link("none"))
        return Guest(
            spec, await restore_machine(Qemu.find(), spec, self.folder / "memory", self.device_state)
        )


class Guest:
    def __init__(self, spec: MachineSpec, machine) -> None:
        self.spec, self.machine = spec, machine
        self.agents: list[Agent] = []
        self.connections = []

    @classmethod
    async def boot(cls, folder: Path, disks: list[Disk]) -> "Guest":
        folder.mkdir()
        spec = MachineSpec(folder, 1, MEMORY_MB, disks, Link("none"))
        return cls(spec, await Qemu.find().boot(spec, prepare_boot_image(find_kernel(), "serial")))

    async def dial(self):
        self.connections.append(await self.machine.dial())
        return self.connections[-1]

    async def connect(self, hostname: str = "box") -> Agent:
        self.agents.append(await Agent.connect(self.dial, timeout=TIMEOUT, identity=Identity(hostname)))
        return self.agents[-1]

    async def snapshot(self, folder: Path) -> Snapshot:
        """Capture a booted guest, wherever its streams are."""
        folder.mkdir()
        await self.machine.freeze()
        with LayerWriter(
            folder / "pages", uuid=str(uuid.uuid4()), parent_uuid=None, size=MEMORY_MB << 20
        ) as pages:
            device_state = await self.machine.save(pages, [])
        _copy(self.spec.disks[0].path, folder / "disk")
        await self.machine.thaw()
        with Layer.open(folder / "pages") as layer:
            Chain([layer]).export(folder / "memory")
        (folder / "pages").unlink()
        (folder / "memory").chmod(0o666)
        return Snapshot(folder, device_state)

    async def stop(self) -> None:
        for agent in self.agents:
            agent.close()
        await self.machine.kill()
        shutil.rmtree(self.spec.folder)
