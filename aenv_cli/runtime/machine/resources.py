"""What the host lends one machine: a folder, a network link, attachments, cgroups and the VMM's process."""

import asyncio
import errno
import logging
import os
import shutil
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress

from aenv_cli.errors import AenvError
from aenv_cli.runtime.machine.services import HostServices
from aenv_cli.runtime.network import EgressRules, Link
from aenv_cli.runtime.network.attachment import Learnt
from aenv_cli.runtime.tasks import in_background, start_task, to_the_end
from aenv_cli.runtime.vmm import Disk, Machine, MachineSpec, Vmm, cgroups

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1
_USUAL_EXIT_SECONDS, _EXIT_SECONDS = 0.1, 0.5


def disk_names(machine: str, drives: int) -> list[str]:
    """Name a machine's disks as the storage process knows them, the root disk first."""
    return [f"{machine}-disk{index}" for index in range(1 + drives)]


def memory_name(machine: str) -> str:
    return f"{machine}-memory"


class MachineResources:
    """All of it goes by the machine's name, so `close` also frees what an earlier node set up."""

    machine: Machine

    def __init__(self, host: HostServices, name: str, *, cpus: int, memory_mb: int, drives: int = 0) -> None:
        self._host = host
        self._cpus, self._memory_mb = cpus, memory_mb
        self.storage = host.storage
        self.name = name
        self.folder = host.machines / name
        self.disk_names = disk_names(name, drives)
        self.memory_name = memory_name(name)
        self.attachments = (*self.disk_names, self.memory_name)
        self._stack = AsyncExitStack()
        self.lease = self._stack.enter_context(host.layers.lease())
        self._stack.callback(self._remove_folder)
        self._stack.push_async_callback(host.network.detach, name)
        if host.extension:
            self._stack.push_async_callback(host.extension.stop, name)
        self._stack.push_async_callback(self._detach_all)

    async def open(self, vmm: Vmm, egress: EgressRules, learnt: Learnt | None = None) -> Link:
        self.folder.mkdir(mode=0o700)
        return await self._host.network.attach(self.name, egress, learnt=learnt, needs_tap=vmm.needs_tap)

    def machine_spec(self, disks: Sequence[Disk], link: Link) -> MachineSpec:
        return MachineSpec(self.folder, self._cpus, self._memory_mb, disks, link, self._host.rates)

    async def own(self, machine: Machine) -> None:
        self.machine = machine
        limits = cgroups.limited(
            self._host.cgroup_parents,
            self.folder,
            machine.process,
            cpus=self._cpus,
            memory_mb=self._memory_mb,
        )
        await self._stack.enter_async_context(limits)
        self._stack.push_async_callback(machine.kill)

    async def _detach_all(self) -> None:
        await asyncio.gather(*map(self._detach, self.attachments))

    async def _detach(self, name: str) -> None:
        try:
            await self.storage.detach(name)
        except AenvError as error:  # A dead storage process holds nothing.
            log.warning("cannot detach %s: %s", name, error)

    def _remove_folder(self) -> None:
        try:
            cgroups.remove_cgroups(self.folder)
            _remove_tree(str(self.folder))
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):  # Even a removal needs a descriptor.
                asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._remove_folder)
            elif self.folder.exists():
                log.warning("cannot remove %s: %s", self.folder, error)

    async def close(self) -> None:
        await to_the_end(self._close())

    async def _close(self) -> None:
        closing = start_task(self._stack.aclose())
        # The VMM is killed first, so that its guest sees no read fail. Unless a read waits, it soon exits.
        await asyncio.wait([closing], timeout=_USUAL_EXIT_SECONDS)
        with suppress(AenvError):
            # On KVM a VMM's exit can wait for a page that the kernel reads for the machines that share it.
            if not closing.done() and await self.storage.abandon(self.attachments):
                await asyncio.wait([closing], timeout=_EXIT_SECONDS)
                if not closing.done():
                    in_background(asyncio.wait_for(closing, None), f"end machine {self.name}")
                    return
        await closing


def _remove_tree(folder: str) -> None:
    """For the usual few files, `rmtree` costs several times as much."""
    for name in os.listdir(folder):
        try:
            os.unlink(f"{folder}/{name}")
        except IsADirectoryError:
            shutil.rmtree(f"{folder}/{name}")
    os.rmdir(folder)
