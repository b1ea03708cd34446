"""Where networks' records are kept: in the catalog, or for a cluster in etcd."""

from collections.abc import Callable, Sequence
from typing import Protocol

from aenv_cli.errors import Conflict
from aenv_cli.registry.documents import parse
from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.private_networks.models import PrivateNetwork
from aenv_cli.runtime.records import Sandbox
from aenv_cli.runtime.sandbox.records import SandboxRecords

_KEY = "network:"


class Directory(Protocol):
    """It knows the networks of all projects, each by its `key`."""

    async def all(self) -> list[PrivateNetwork]: ...

    async def get(self, key: str) -> PrivateNetwork | None: ...

    async def add(self, networks: Sequence[PrivateNetwork], commit_members: Callable[[], None]) -> None:
        """Add all of them, and their first members, or nothing."""

    async def remove(self, network: PrivateNetwork) -> None: ...

    async def reserve(self, sandbox: Sandbox) -> None:
        """Keep a sandbox's networks on this node, or refuse it because another has members of theirs."""


def name_is_taken(network: PrivateNetwork) -> Conflict:
    return Conflict(f"network with name {network.label} already exists")


def parse_network(key: str, data: bytes) -> PrivateNetwork:
    return parse(PrivateNetwork, data, f"the network {key}", hint="upgrade aenv")


class CatalogDirectory:
    def __init__(self, catalog: Catalog, records: SandboxRecords) -> None:
        self._catalog = catalog
        self._records = records

    async def all(self) -> list[PrivateNetwork]:
        return [parse_network(key, text.encode()) for key, text in self._catalog.meta_under(_KEY).items()]

    async def get(self, key: str) -> PrivateNetwork | None:
        text = self._catalog.get_meta(_KEY + key)
        return parse_network(key, text.encode()) if text else None

    async def add(self, networks: Sequence[PrivateNetwork], commit_members: Callable[[], None]) -> None:
        with self._records.together():
            for network in networks:
                if self._catalog.get_meta(_KEY + network.key):
                    raise name_is_taken(network)
                self._catalog.set_meta(_KEY + network.key, network.model_dump_json())
            commit_members()

    async def remove(self, network: PrivateNetwork) -> None:
        self._catalog.delete_meta(_KEY + network.key)

    async def reserve(self, sandbox: Sandbox) -> None:
        """There is no other node."""
