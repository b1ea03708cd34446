"""Volumes as users see them: making, finding and removing them."""

import re
from collections.abc import Mapping

from aenv_cli.errors import InvalidInput, NotFound
from aenv_cli.observers import Observers
from aenv_cli.runtime.catalog.volumes import Volume
from aenv_cli.runtime.projects import current_project, qualified, sees
from aenv_cli.runtime.records import NAME_LIMIT, new_id, new_token, now
from aenv_cli.runtime.volumes.directory import Directory


def check_volume_name(name: str) -> None:
    if len(name) > NAME_LIMIT or not re.fullmatch(r"[\w-][\w.-]*", name, re.ASCII):
        raise InvalidInput(
            f"{name!r} cannot be a volume's name",
            hint=f"use up to {NAME_LIMIT} ASCII letters, digits and _ . -, with no dot first",
        )


class Volumes:
    """Each method takes a volume's name or ID, and sees only the caller's project."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self.on_remove = Observers[[Volume]]()

    async def look_up(self, reference: str) -> Volume | None:
        found = await self._directory.named(qualified(reference)) or await self._directory.get(reference)
        return found if found and sees(found.project) else None

    async def find(self, reference: str) -> Volume:
        if volume := await self.look_up(reference):
            return volume
        raise NotFound(f"no volume {reference!r}", hint="`aenv volume ls` lists the volumes")

    async def all(self) -> list[Volume]:
        return [volume for volume in await self._directory.all() if sees(volume.project)]

    async def create_folder(self, name: str, *, labels: Mapping[str, str] | None = None) -> Volume:
        check_volume_name(name)
        volume = Volume(
            id=new_id(),
            name=name,
            project=current_project(),
            kind="folder",
            created_at=now(),
            labels=dict(labels or {}),
            token=new_token(),
        )
        await self._directory.add(volume)
        return volume

    async def remove(self, reference: str) -> Volume:
        while not await self._directory.delete(volume := await self.find(reference)):
            pass
        self.on_remove.notify(volume)
        return volume
