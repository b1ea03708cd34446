"""The content of folder volumes: a directory each, in the home of the node that made the volume."""

import asyncio
import hmac
import os
from collections.abc import AsyncIterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from aenv_cli.errors import Conflict, CorruptData, InvalidInput, Unauthorized
from aenv_cli.files import sync_path
from aenv_cli.runtime.catalog.volumes import Volume
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.folders.content import DIRECTORY_MODE, Attributes, Content, Item
from aenv_cli.runtime.folders.files import check_reserve
from aenv_cli.runtime.folders.trees import delete_tree, is_in_use, measure_tree, scratch_path
from aenv_cli.runtime.records import Mount, new_token
from aenv_cli.runtime.tasks import in_background, step
from aenv_cli.runtime.volumes.directory import Directory


class FolderVolumes:
    def __init__(self, core: Core, directory: Directory) -> None:
        self._root = core.home.folders
        self._node_id = core.node_id
        self._reserve = core.settings.disk_reserve_mb << 20
        self._directory = directory
        # The volumes that have a directory and no record yet, and must not be collected.
        self._being_made: set[str] = set()

    @contextmanager
    def _making(self, name: str) -> Iterator[Path]:
        self._being_made.add(name)
        try:
            yield self._root / name
        finally:
            self._being_made.discard(name)

    async def add(self, volume: Volume) -> Volume:
        """The directory comes first, so a record without one always means a loss."""
        with self._making(volume.id) as path, step(f"create volume {volume.name}"):
            await self._make(path)
            try:
                await self._directory.add(volume := volume.but(node=self._node_id))
            except Conflict:
                path.rmdir()
                raise
        return volume

    async def convert(self, blank: Volume) -> Volume | None:
        """Make a folder of a block volume that holds nothing. Return None if that has changed meanwhile."""
        unset = {"is_blank": False, "snapshot_id": "", "size_mb": 0}
        folder = blank.but(kind="folder", token=new_token(), node=self._node_id, **unset)
        with step(f"share volume {blank.name}"):
            await self._make(self._root / blank.id)
        return folder if await self._directory.replace(blank, folder) else None

    async def _make(self, path: Path) -> None:
        self._root.mkdir(mode=0o700, exist_ok=True)
        path.mkdir(exist_ok=True)
        path.chmod(DIRECTORY_MODE)
        await asyncio.to_thread(sync_path, self._root)

    def discard(self, volume: Volume) -> None:
        """Learn that a volume has been removed."""
        if volume.kind == "folder" and volume.node == self._node_id:
            doomed = self._root / f".{volume.id}"
            with suppress(OSError):  # What is left goes with the next collection.
                (self._root / volume.id).rename(doomed)
            in_background(delete_tree(doomed), f"delete the files of volume {volume.name}")

    async def located(self, mount: Mount) -> Mount:
        """Refuse a shared folder that another node has. A host's path has its symlinks resolved only once."""
        if mount.host_path and not mount.node:
            if not os.path.isabs(mount.host_path) or "\0" in mount.host_path:
                raise InvalidInput(f"{mount.host_path!r} is not an absolute path of the host")
            real_path = await asyncio.to_thread(os.path.realpath, mount.host_path)
            return mount.but(real_path=real_path, node=self._node_id)
        if mount.host_path:
            self._check_node(mount.node, mount.host_path)
        elif volume := await self._directory.get(mount.volume_id):
            self._check_here(volume)
            return mount.but(node=volume.node)
        return mount

    def _check_node(self, node: str, what: str) -> None:
        if node != self._node_id:
            raise Conflict(
                f"the files of {what} are on node {node}, and not on {self._node_id}",
                hint="a sandbox runs on the node that has its shared folders, so they must all be on one",
            )

    def _check_here(self, volume: Volume) -> None:
        self._check_node(volume.node, f"volume {volume.label}")
        if not (self._root / volume.id).is_dir():
            raise CorruptData(
                f"the files of volume {volume.label} are gone: {self._root / volume.id} is missing",
                hint="put that folder back, or remove the volume",
            )

    async def node_of(self, volume_id: str) -> str:
        volume = await self._directory.get(volume_id)
        return volume.node if volume else ""

    async def content(self, volume_id: str, token: str, path: str) -> Content:
        """The token alone decides. Without it, nobody learns whether the volume exists."""
        volume = await self._directory.get(volume_id)
        if not (volume and volume.token and hmac.compare_digest(token.encode(), volume.token.encode())):
            raise Unauthorized(
                "the volume's token is missing or wrong, or the volume has been removed",
                hint="GET /volumes/{id} gives the token",
            )
        self._check_here(volume)
        return Content(self._root / volume.id, path)

    async def write(
        self, content: Content, data: AsyncIterable[bytes], attributes: Attributes, *, force: bool
    ) -> Item:
        """The file appears whole or not at all, and is on the disk when this returns."""
        await asyncio.to_thread(content.check_writable, force=force)
        with step(f"write {content.path!r}"):
            async with scratch_path(self._root) as upload:
                with open(upload, "xb") as file:
                    async for piece in data:
                        check_reserve(file.fileno(), self._reserve)
                        await asyncio.to_thread(file.write, piece)
                return await asyncio.to_thread(content.place, upload, attributes, force=force)

    async def remove(self, content: Content) -> None:
        async with scratch_path(self._root) as doomed:
            await asyncio.to_thread(content.move_out, doomed)

    async def _own(self) -> list[Volume]:
        return [
            one for one in await self._directory.all() if (one.kind, one.node) == ("folder", self._node_id)
        ]

    async def usage(self) -> tuple[int, int]:
        """Return how many this node has, and the bytes of their files and of leftovers."""
        return len(await self._own()), await measure_tree(self._root) if any(self._root.glob("*")) else 0

    async def disk_use(self, project: str) -> int:
        own = [self._root / one.id for one in await self._own() if one.project == project]
        return sum([await measure_tree(path) for path in own])

    async def missing(self) -> list[Volume]:
        """List this node's volumes whose directories are gone."""
        absent = [one for one in await self._own() if not (self._root / one.id).is_dir()]
        return [one for one in absent if await self._directory.get(one.id)]

    async def collect(self) -> None:
        """Delete what a killed node has left, and the files of volumes that another node has removed."""
        for path in list(self._root.glob("*")):
            is_needed = path.name in self._being_made or is_in_use(path)
            if not (is_needed or await self._directory.get(path.name)):
                await delete_tree(path)
