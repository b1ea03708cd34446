"""Run as a program: become nobody, restore the snapshot in argv[1], change its note and save it again."""

import asyncio
import concurrent.futures.thread  # noqa: F401 (nobody may be unable to read it later)
import os
import sys
from pathlib import Path

from aenv_cli.config import Settings
from aenv_cli.runtime.vmm.firecracker import Firecracker
from aenv_cli.runtime.vmm.host import KVM
from tests.vmm.rig import Saved, restored, status_of

NOBODY = 65534


async def main(folder: Path) -> None:
    vmm = Firecracker.find(Settings(firecracker=str(folder / "firecracker")))
    async with restored(vmm, Saved(folder, (folder / "pages",)), folder) as vm:
        assert status_of(vm.machine.process.pid)["Uid"].split()[0] == str(NOBODY)
        await vm.sh("echo nobody >> /ram/note")
        print((await vm.save()).folder)


if __name__ == "__main__":
    os.setgroups([KVM.stat().st_gid])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    asyncio.run(main(Path(sys.argv[1])))
