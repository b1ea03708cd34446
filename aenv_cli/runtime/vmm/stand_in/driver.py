"""The node's side of the stand-in: it starts the program in `guest`, and controls it."""

import asyncio
import socket
import sys
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.errors import AenvError
from aenv_cli.observers import Observers
from aenv_cli.overlaybd import LayerWriter
from aenv_cli.registry.manifest import Platform
from aenv_cli.runtime.agent.memory import PageMap
from aenv_cli.runtime.boot import BootImage
from aenv_cli.runtime.vmm.base import Load, MachineSpec
from aenv_cli.runtime.vmm.capture import PrivatePages
from aenv_cli.runtime.vmm.console import last_words
from aenv_cli.runtime.vmm.process import VmProcess, connect, listen, start_child

_RUN = "import sys; sys.path.append(sys.argv.pop(1)); from guest.machine import main; main()"
_CONTROL_SECONDS = 180


class StandIn:
    programs = (Path(sys.executable),)
    transport: Literal["serial"] = "serial"
    early_console = ""
    needs_tap = False

    def __init__(self, architecture: Architecture = HOST) -> None:
        self.platform = Platform(
            vmm="stand-in",
            version="1",
            state_format="1",
            accelerator="none",
            cpu="none",
            architecture=architecture,
        )

    async def boot(self, spec: MachineSpec, image: BootImage) -> "StandInMachine":
        machine, load = await self.prepare(spec, Path("/dev/zero"))
        await load(b"boot")
        return machine

    async def prepare(self, spec: MachineSpec, memory: Path) -> tuple["StandInMachine", Load]:
        # The process waits for its state. If our end closes first, it exits.
        ours, theirs = socket.socketpair()
        with (
            ours,
            theirs,
            listen(spec.folder / "control.sock") as control,
            listen(spec.folder / "agent.sock") as agent,
        ):
            fds = [theirs.fileno(), control.fileno(), agent.fileno()]
            arguments = (Path(__file__).parent, memory, spec.memory_mb << 20, spec.disks[0].path, *fds)
            argv = [sys.executable, "-I", "-S", "-c", _RUN, *map(str, arguments)]
            child = start_child(argv, spec.folder, fds=fds)
            machine = StandInMachine(spec.folder, VmProcess(child.pid, child), ours.dup())
        return machine, machine.load

    async def adopt(self, folder: Path, process: VmProcess) -> "StandInMachine":
        return StandInMachine(folder, process)


class StandInMachine:
    def __init__(self, folder: Path, process: VmProcess, incoming: socket.socket | None = None) -> None:
        self.process = process
        self.on_halt = Observers[[]]()
        self._folder = folder
        self._incoming = incoming
        self._pages = PrivatePages(process.pid)

    async def load(self, device_state: bytes) -> None:
        assert self._incoming
        with self._incoming as stream, suppress(ConnectionError):  # It has exited, which `dial` reports.
            stream.setblocking(False)
            await asyncio.get_running_loop().sock_sendall(stream, device_state)

    async def dial(self) -> socket.socket:
        if not self.process.running:
            raise AenvError(f"the stand-in has exited: {last_words(self._folder)}")
        return connect(self._folder / "agent.sock")

    async def has_written(self, least: int, size: int) -> bool:
        """It has no kernel, and so no cache or free pages that would make the answer matter."""
        return False

    async def freeze(self) -> None:
        await self._ask("freeze")

    async def thaw(self) -> None:
        await self._ask("thaw")

    async def save(
        self, memory: LayerWriter, earlier: Iterable[Path], page_map: PageMap | None = None
    ) -> bytes:
        address = int(await self._ask("address"))
        await asyncio.to_thread(self._pages.save, address, memory, earlier, page_map)
        # Last, because the kernel shows a process that has just died as having written no page.
        return await self._ask("state")

    async def _ask(self, request: str) -> bytes:
        try:
            async with asyncio.timeout(_CONTROL_SECONDS):
                reader, writer = await asyncio.open_unix_connection(
                    sock=connect(self._folder / "control.sock")
                )
                with closing(writer):
                    writer.write(request.encode())
                    return await reader.readexactly(int(await reader.readline()))
        except (OSError, EOFError, ValueError):
            raise AenvError(f"the stand-in did not answer `{request}`") from None

    def commit(self) -> None:
        self._pages.commit()

    async def kill(self) -> None:
        await self.process.kill()
        self.release()

    def release(self) -> None:
        if self._incoming:
            self._incoming.close()
        self.process.release()
