"""Secrets, which the egress proxy puts into a sandbox's requests. No call returns a value."""

from datetime import datetime
from typing import NamedTuple, Self

from aenv_cli.client.connection import Connection
from aenv_cli.client.driver import blocking
from aenv_cli.client.models import Json


class SecretInfo(NamedTuple):
    id: str
    name: str
    # What stands for the value in a header, as in f"Bearer {secret.placeholder}".
    placeholder: str
    # How many values it has had.
    version: int
    created_at: datetime
    updated_at: datetime

    @classmethod
    def of(cls, row: Json) -> Self:
        times = (datetime.fromisoformat(row[key]) for key in ("createdAt", "updatedAt"))
        return cls(row["secretID"], row["name"], row["placeholder"], row["currentVersion"], *times)


class Secrets:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @blocking
    async def create(self, name: str, value: str) -> SecretInfo:
        body = {"name": name, "value": value}
        return SecretInfo.of(await self._connection.acall("POST", "/secrets", body=body))

    @blocking
    async def update(self, secret: str, value: str) -> SecretInfo:
        """Give it a new value, which running sandboxes use from their next request on."""
        row = await self._connection.acall("PUT", "/secret", {"secret": secret}, {"value": value})
        return SecretInfo.of(row)

    @blocking
    async def list(self) -> list[SecretInfo]:
        return [*map(SecretInfo.of, await self._connection.acall("GET", "/secrets"))]

    @blocking
    async def remove(self, secret: str) -> None:
        """By its name or its ID. Requests that need it fail from then on."""
        await self._connection.acall("DELETE", "/secret", {"secret": secret})
