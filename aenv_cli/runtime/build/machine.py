"""The machine that runs a stage's steps, with the drives that they read and write beside its disk."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from string import ascii_lowercase
from typing import Self

from aenv_cli.errors import LimitExceeded
from aenv_cli.registry.manifest import Drive, LayerChain, Manifest
from aenv_cli.runtime.agent import Agent
from aenv_cli.runtime.build.trees import STAGING, GuestTree
from aenv_cli.runtime.machine.capture import capture
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.machine.services import HostServices
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.snapshot.service import derive
from aenv_cli.runtime.templates import DRIVE_LIMIT


class BuildMachine:
    """A drive is mounted only while it is needed, so that no command meets it by chance."""

    def __init__(
        self, instance: Instance, agent: Agent, drives: Mapping[str, LayerChain], online: bool
    ) -> None:
        self.agent = agent
        self._instance = instance
        self._drives = dict(drives)
        self._online = online

    @classmethod
    async def boot(
        cls, host: HostServices, manifest: Manifest, drives: Mapping[str, LayerChain], *, online: bool
    ) -> Self:
        if len(drives) > DRIVE_LIMIT:
            raise LimitExceeded(
                f"a step mounts at most {DRIVE_LIMIT} caches, stages and images, the context included",
                hint="let one cache hold several folders",
            )
        extra = tuple(Drive(name=name, mount_path=STAGING, volume=disk) for name, disk in drives.items())
        egress = EgressRules() if online else EgressRules.parse(internet=False)
        instance = await Instance.launch(
            host, derive(manifest, init="", drives=extra), hostname="build", egress=egress
        )
        try:
            agent = await instance.agent()
            for _ in drives:
                await agent.mounts.unmount(STAGING)
            if drives:
                await agent.files.remove(STAGING)
        except BaseException:
            await instance.destroy()
            raise
        return cls(instance, agent, drives, online)

    def has(self, drives: Mapping[str, LayerChain], *, online: bool) -> bool:
        return online == self._online and drives.items() <= self._drives.items()

    @asynccontextmanager
    async def staged(self, drive: str = "") -> AsyncIterator[GuestTree]:
        """Mount a drive for a moment, or without a name an empty folder of the guest's memory."""
        await self.agent.files.mkdir(STAGING)
        if drive:
            device = f"/dev/vd{ascii_lowercase[1 + list(self._drives).index(drive)]}"
            # With `discard` what a cache deletes takes no room on the host.
            await self.agent.mounts.mount(device, STAGING, "ext4", "no_prefetch_block_bitmaps,discard")
        else:
            await self.agent.mounts.mount("tmpfs", STAGING, "tmpfs")
        yield GuestTree(self.agent.files, STAGING)
        await self.agent.mounts.unmount(STAGING)
        await self.agent.files.remove(STAGING)

    async def save(self, commit: Callable[[Manifest], None]) -> Manifest:
        """Snapshot the disk and the drives, but never the memory, which may hold a secret."""
        return await capture(self._instance, lambda new: commit(new.manifest), sync=True, memory=False)

    def note_saved(self, drives: Mapping[str, LayerChain]) -> None:
        """Learn what these drives have become, so that the next step that wants them needs no boot."""
        self._drives |= drives

    async def destroy(self) -> None:
        await self._instance.destroy()
