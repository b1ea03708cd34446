"""A cluster's secrets. etcd has the sealed values and the store their key, so neither alone reveals one."""

import os

from aenv_cli.cluster import schema
from aenv_cli.cluster.etcd import BATCH, Etcd
from aenv_cli.cluster.schema import SECRETS, SECRETS_CHANGED, SECRETS_KEY, ClusterConfig
from aenv_cli.registry.objects import ObjectStore
from aenv_cli.runtime.records import new_id
from aenv_cli.runtime.secrets import KEY_BYTES, Secret, checked_key
from aenv_cli.runtime.tasks import in_thread


class EtcdSecretStore:
    def __init__(self, etcd: Etcd, config: ClusterConfig, store: ObjectStore) -> None:
        self._etcd, self._config, self._store = etcd, config, store
        # The marker's revision, and the secrets as of then or later.
        self._known: tuple[int, dict[str, Secret]] = (0, {})

    async def all(self) -> dict[str, Secret]:
        marker = await self._etcd.get(SECRETS_CHANGED)
        revision, secrets = self._known
        if marker and marker.revision != revision:
            items = [item async for page in self._etcd.pages(SECRETS, size=BATCH) for item in page]
            secrets = {item.key.removeprefix(SECRETS): schema.parse(Secret, item) for item in items}
            self._known = marker.revision, secrets
        return secrets

    async def replace(self, key: str, before: Secret | None, after: Secret | None) -> bool:
        etcd, key = self._etcd, SECRETS + key
        item = await etcd.get(key)
        if (item and schema.parse(Secret, item)) != before:
            return False
        changes = [etcd.put(key, after.model_dump_json()) if after else etcd.delete(key)]
        unchanged = etcd.is_at(key, item.revision if item else 0)
        return bool(await etcd.commit([*changes, etcd.put(SECRETS_CHANGED)], only_if=[unchanged]))

    async def master_key(self) -> bytes:
        etcd, store = self._etcd, self._store
        while not (item := await etcd.get(SECRETS_KEY)):
            await self._propose_key()
        name = item.value.decode()
        return checked_key(await in_thread(lambda _: store.get(name, KEY_BYTES)), f"{store.location}/{name}")

    async def _propose_key(self) -> None:
        """etcd settles whose key counts, since not every store can."""
        etcd, name = self._etcd, f"keys/{self._config.id}-{new_id()}"
        await in_thread(lambda _: self._store.put(name, os.urandom(KEY_BYTES)))
        if not await etcd.commit([etcd.put(SECRETS_KEY, name)], only_if=[etcd.is_at(SECRETS_KEY, 0)]):
            await in_thread(lambda _: self._store.delete(name))
