"""Projects, their keys, and the templates that they share. Only the operator changes any of them."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple, Self

from aenv_cli.client.connection import Connection
from aenv_cli.client.driver import blocking
from aenv_cli.client.models import Json
from aenv_cli.errors import InvalidInput

_AMOUNTS = {"sandboxes": "sandboxes", "memory_mb": "memoryMB", "disk_mb": "diskMB"}


class KeyInfo(NamedTuple):
    id: str
    name: str
    project: str
    # The key's last characters.
    ending: str
    created_at: datetime
    # The key itself, which only `create` returns.
    key: str = ""

    @classmethod
    def of(cls, row: Json) -> Self:
        created_at = datetime.fromisoformat(row["createdAt"])
        return cls(row["keyID"], row["name"], row["project"], row["ending"], created_at, row.get("key", ""))

    def __repr__(self) -> str:
        return f"<key {self.name} of project {self.project}>"


class ProjectInfo(NamedTuple):
    name: str
    grants: list[str]
    # Both have `sandboxes`, `memory_mb` and `disk_mb`. A quota of None is no limit.
    quota: dict[str, int | None]
    used: dict[str, int]

    @classmethod
    def of(cls, row: Json) -> Self:
        quota, used = (
            {ours: row[part][wire] for ours, wire in _AMOUNTS.items()} for part in ("quota", "used")
        )
        return cls(row["name"], row["grants"], quota, used)


class Keys:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @blocking
    async def create(self, name: str, *, project: str) -> KeyInfo:
        """Make a key, and its project if that is new. The server keeps only a hash of the result's `key`."""
        return KeyInfo.of(
            await self._connection.acall("POST", "/keys", body={"name": name, "project": project})
        )

    @blocking
    async def list(self) -> list[KeyInfo]:
        return [*map(KeyInfo.of, await self._connection.acall("GET", "/keys"))]

    @blocking
    async def remove(self, key: str) -> None:
        """By its ID, its name, or PROJECT~NAME. Its open requests are cut off."""
        await self._connection.acall("DELETE", "/keys", {"key": key})


class Projects:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @blocking
    async def shared(self) -> list[str]:
        """Return the names of the templates that every project may use."""
        names: list[str] = await self._connection.acall("GET", "/shared")
        return names

    @blocking
    async def list(self) -> list[ProjectInfo]:
        """With a project's key, that project alone."""
        return [*map(ProjectInfo.of, await self._connection.acall("GET", "/projects"))]

    @blocking
    async def set(
        self,
        project: str,
        *,
        quota: Mapping[str, int | None] | None = None,
        grant: Sequence[str] = (),
        revoke: Sequence[str] = (),
    ) -> ProjectInfo:
        """Change a project, which is made if it is new. A quota left out stays, and None lifts one."""
        if unknown := (quota or {}).keys() - _AMOUNTS.keys():
            raise InvalidInput(f"there is no quota {min(unknown)!r}", hint=f"use {', '.join(_AMOUNTS)}")
        body = {_AMOUNTS[name]: value for name, value in (quota or {}).items()}
        change = {**body, "grant": [*grant], "revoke": [*revoke]}
        return ProjectInfo.of(
            await self._connection.acall("PATCH", "/projects", {"project": project}, change)
        )

    @blocking
    async def remove(self, project: str) -> None:
        """Remove a project that has no key, and nothing else, left."""
        await self._connection.acall("DELETE", "/projects", {"project": project})

    @blocking
    async def share(self, template: str) -> None:
        """Let every project use what a name of the operator's, and each of its tags, stands for."""
        await self._connection.acall("PUT", "/shared", {"name": template})

    @blocking
    async def unshare(self, template: str) -> None:
        await self._connection.acall("DELETE", "/shared", {"name": template})
