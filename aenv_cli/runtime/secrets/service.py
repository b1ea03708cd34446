"""Creating, finding, changing and removing secrets. No error of this module quotes a value."""

import re
from collections.abc import Mapping
from secrets import token_hex

from aenv_cli.errors import Conflict, InvalidInput, LimitExceeded, NotFound
from aenv_cli.runtime.network.proxy_rules import RANDOMIZED
from aenv_cli.runtime.projects import current_project, qualified, sees
from aenv_cli.runtime.records import new_id, now
from aenv_cli.runtime.secrets.sealing import Sealer
from aenv_cli.runtime.secrets.store import Secret, SecretStore

SECRET_LIMIT = 1000
VALUE_LIMIT = 16 << 10
_ID_PREFIX = "sec_"
_NAME = re.compile(r"[a-z0-9_][a-z0-9_.-]{0,127}")
# E2B's: entries, and the bytes of a key, of a value and of all.
_METADATA_LIMITS = (32, 128, 1024, 8192)


class Secrets:
    """Each method takes a secret's ID or its name, in any letter case."""

    def __init__(self, store: SecretStore) -> None:
        self._store = store
        self._sealer: Sealer | None = None

    async def sealer(self) -> Sealer:
        if self._sealer is None:
            self._sealer = Sealer(await self._store.master_key())
        return self._sealer

    async def all(self) -> list[Secret]:
        """The caller's, newest first."""
        seen = (secret for secret in (await self._store.all()).values() if sees(secret.project))
        return sorted(seen, key=lambda secret: (secret.created_at, secret.id), reverse=True)

    async def find(self, reference: str) -> Secret:
        wanted = reference.lower()
        for secret in await self.all():
            if wanted in (secret.id, secret.label):
                return secret
        raise NotFound(f"no secret {reference[:200]!r}", hint="`aenv secret ls` lists the secrets")

    async def create(
        self, name: str, value: str, metadata: Mapping[str, str], *, randomized: bool = False
    ) -> Secret:
        name, project, secret_id, time = name.lower(), current_project(), _ID_PREFIX + new_id(), now()
        _check_name(name)
        _check(value, metadata)
        if sum(one.project == project for one in await self.all()) >= SECRET_LIMIT:
            raise LimitExceeded(f"a project can have {SECRET_LIMIT} secrets", hint="remove some")
        secret = Secret(
            id=secret_id,
            name=name,
            project=project,
            sealed_value=(await self.sealer()).seal(value, secret_id),
            reference=RANDOMIZED + token_hex(16) if randomized else name,
            metadata=dict(metadata),
            created_at=time,
            updated_at=time,
        )
        if not await self._store.replace(qualified(name), None, secret):
            raise Conflict(f"a secret named {name!r} exists", hint="--replace gives it a new value")
        return secret

    async def update(self, reference: str, value: str, metadata: Mapping[str, str] | None = None) -> Secret:
        _check(value, metadata or {})
        while True:
            before = await self.find(reference)
            changes = {
                "sealed_value": (await self.sealer()).seal(value, before.id),
                "revision": before.revision + 1,
                "metadata": before.metadata if metadata is None else dict(metadata),
                "updated_at": now(),
            }
            if await self._store.replace(before.key, before, after := before.model_copy(update=changes)):
                return after

    async def remove(self, reference: str) -> None:
        while True:
            secret = await self.find(reference)
            if await self._store.replace(secret.key, secret, None):
                return

    async def by_reference(self) -> dict[tuple[str, str], Secret]:
        """Every project's, by the project and what the placeholder holds."""
        return {(one.project, one.reference): one for one in (await self._store.all()).values()}


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or name.startswith((_ID_PREFIX, RANDOMIZED)):
        # A value that was put in the name's place must not come back either.
        raise InvalidInput(
            "that cannot be a secret's name",
            hint=f"use up to 128 letters, digits and _ . -, without {_ID_PREFIX} or {RANDOMIZED} first",
        )


def _check(value: str, metadata: Mapping[str, str]) -> None:
    if not value:
        raise InvalidInput("a secret's value cannot be empty")
    if len(value.encode()) > VALUE_LIMIT:
        raise LimitExceeded(f"a secret's value can have {VALUE_LIMIT} bytes")
    keys, values = ([len(text.encode()) for text in texts] for texts in (metadata, metadata.values()))
    sizes = (len(metadata), max(keys, default=0), max(values, default=0), sum(keys) + sum(values))
    if any(size > limit for size, limit in zip(sizes, _METADATA_LIMITS, strict=True)):
        limits = "{} entries, with {} bytes in a key, {} in a value and {} in all".format(*_METADATA_LIMITS)
        raise InvalidInput(f"a secret's metadata can have {limits}")
