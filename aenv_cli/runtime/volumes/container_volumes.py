"""What containers expect: several may write to one volume, and an anonymous one goes with its container."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from weakref import WeakValueDictionary

from aenv_cli.errors import Conflict, NotFound
from aenv_cli.runtime.catalog.volumes import Volume
from aenv_cli.runtime.records import Mount, Sandbox
from aenv_cli.runtime.volumes.service import Volumes


class ContainerVolumes:
    def __init__(self, volumes: Volumes) -> None:
        self._volumes = volumes
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def sharing(self, mounts: Sequence[Mount]) -> AsyncIterator[list[Volume]]:
        """Surround a container's creation, and yield the volumes that have become folders for it.

        A block volume takes one writer. So one that another container mounts too becomes a folder, if
        nothing has been written to it yet.
        """
        async with AsyncExitStack() as turns:
            shared = []
            wanted = {(await self._volumes.find(one.volume)).id: one for one in mounts if one.volume}
            for volume_id, mount in sorted(wanted.items()):
                # Compose creates containers side by side, and each must see the claims of the others.
                await turns.enter_async_context(self._turns.setdefault(volume_id, asyncio.Lock()))
                if folder := await self._share(volume_id, mount):
                    shared.append(folder)
            yield shared

    async def _share(self, volume_id: str, mount: Mount) -> Volume | None:
        while (volume := await self._volumes.find(volume_id)).is_blank:
            others = await self._volumes.users(volume)
            if not others or (mount.read_only and all(claim.read_only for claim in others)):
                break
            if folder := await self._volumes.folders.convert(volume):
                return folder
        return None

    async def remove_anonymous(self, container: Sandbox) -> None:
        """The container has let go of them. One that another container mounts stays."""
        for mount in container.options.mounts:
            if mount.is_anonymous and not mount.is_inherited:
                with suppress(Conflict, NotFound):
                    await self._volumes.remove(mount.volume_id)

    async def follow_removal(self, sandbox: Sandbox) -> None:
        if sandbox.main and sandbox.main.spec.auto_remove:
            await self.remove_anonymous(sandbox)
