"""Where networks' records are kept: in this node's catalog, or in a cluster's etcd."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Protocol

from aenv_cli.errors import Conflict
from aenv_cli.registry.documents import parse
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.private_networks.models import Copy, PrivateNetwork
from aenv_cli.runtime.records import Sandbox

_KEY = "network:"


class NetworkDirectory(Protocol):
    """It knows the networks of all projects, each by its `key`."""

    async def all(self) -> list[PrivateNetwork]: ...

    async def get(self, key: str) -> PrivateNetwork | None: ...

    async def add(self, new: Copy, commit_members: Callable[[], None]) -> None:
        """Add all its networks, and their first members, or nothing."""

    async def remove(self, network: PrivateNetwork) -> None:
        """Its members on this node are gone. One on another node is a conflict."""

    async def members(self, network_id: str) -> list[Sandbox]:
        """Oldest first, on whichever node they are."""

    def holding(self, networks: Sequence[PrivateNetwork]) -> AbstractAsyncContextManager[None]:
        """Have these networks' members on this node, and keep them here while the block adds another."""


def name_is_taken(network: PrivateNetwork) -> Conflict:
    return Conflict(f"network with name {network.label} already exists")


def parse_network(key: str, data: bytes) -> PrivateNetwork:
    return parse(PrivateNetwork, data, f"the network {key}", hint="upgrade aenv")


class CatalogDirectory:
    def __init__(self, core: Core) -> None:
        self._catalog = core.catalog
        self._records = core.records
        self._members = core.members

    async def all(self) -> list[PrivateNetwork]:
        return [parse_network(key, text.encode()) for key, text in self._catalog.meta_under(_KEY).items()]

    async def get(self, key: str) -> PrivateNetwork | None:
        text = self._catalog.get_meta(_KEY + key)
        return parse_network(key, text.encode()) if text else None

    async def add(self, new: Copy, commit_members: Callable[[], None]) -> None:
        with self._records.together():
            for network in new.networks:
                if self._catalog.get_meta(_KEY + network.key):
                    raise name_is_taken(network)
                self._catalog.set_meta(_KEY + network.key, network.model_dump_json())
            commit_members()

    async def remove(self, network: PrivateNetwork) -> None:
        self._catalog.delete_meta(_KEY + network.key)

    async def members(self, network_id: str) -> list[Sandbox]:
        return self._members.of(network_id)

    def holding(self, networks: Sequence[PrivateNetwork]) -> AbstractAsyncContextManager[None]:
        return nullcontext()
