"""Where sealed secrets and their key are kept: in the home, or for a cluster in etcd and its store."""

import asyncio
import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Literal, Protocol

from aenv_cli.errors import CorruptData
from aenv_cli.files import write_atomically
from aenv_cli.registry.documents import parse
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.records import NamedRecord
from aenv_cli.runtime.tasks import step

KEY_BYTES = 32
_ROWS = "secret:"


class Secret(NamedRecord):
    version: Literal[1] = 1
    # How many values it has had. Only the last is kept.
    revision: int = 1
    sealed_value: str
    # What its placeholder holds: its name, or random text.
    reference: str
    metadata: dict[str, str] = {}
    created_at: datetime
    updated_at: datetime

    @property
    def placeholder(self) -> str:
        return f"${{e2b.secrets.{self.reference}}}"

    @property
    def is_randomized(self) -> bool:
        return self.reference != self.name


class SecretStore(Protocol):
    """It knows nothing of projects: a key is a qualified name."""

    async def all(self) -> Mapping[str, Secret]: ...

    async def replace(self, key: str, before: Secret | None, after: Secret | None) -> bool:
        """Return False, and do nothing, if the secret has changed since `before` was read."""

    async def master_key(self) -> bytes:
        """It is made at the first need, and never changes."""


def checked_key(key: bytes | None, where: str) -> bytes:
    if key is None or len(key) != KEY_BYTES:
        raise CorruptData(f"the key of the secrets, {where}, is missing or damaged", hint="restore it")
    return key


class CatalogSecretStore:
    def __init__(self, catalog: Catalog, key_file: Path) -> None:
        self._catalog, self._key_file = catalog, key_file
        self._secrets: dict[str, Secret] | None = None

    async def all(self) -> dict[str, Secret]:
        if self._secrets is None:
            self._secrets = {
                key: parse(Secret, text.encode(), f"the secret {key}", hint="upgrade aenv")
                for key, text in self._catalog.meta_under(_ROWS).items()
            }
        return self._secrets

    async def replace(self, key: str, before: Secret | None, after: Secret | None) -> bool:
        secrets = await self.all()
        if secrets.get(key) != before:
            return False
        if after:
            self._catalog.set_meta(_ROWS + key, after.model_dump_json())
            secrets[key] = after
        else:
            self._catalog.delete_meta(_ROWS + key)
            del secrets[key]
        with step("save a secret"):
            await asyncio.to_thread(self._catalog.sync)
        return True

    async def master_key(self) -> bytes:
        file, is_in_use = self._key_file, bool(await self.all())
        with step("read the key of the secrets"):
            if not (file.exists() or is_in_use):
                write_atomically(file, os.urandom(KEY_BYTES))
            return checked_key(file.read_bytes() if file.exists() else None, str(file))
