"""Where networks' records are kept, and their members placed: on this node, or anywhere in a cluster."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from aenv_cli.errors import AenvError, Conflict
from aenv_cli.registry.documents import parse
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.private_networks.models import Copy, PrivateNetwork
from aenv_cli.runtime.records import Sandbox

_KEY = "network:"

# Starts copies on this node. Each starts or fails on its own.
StartCopies = Callable[[Sequence[Copy]], Awaitable[list[Copy | AenvError]]]


class NetworkDirectory(Protocol):
    """It knows the networks of all projects, each by its `key`."""

    async def all(self) -> list[PrivateNetwork]: ...

    async def get(self, key: str) -> PrivateNetwork | None: ...

    async def add(self, networks: Sequence[PrivateNetwork], commit_members: Callable[[], None]) -> None:
        """Add all of them, and their first members, or nothing."""

    async def remove(self, network: PrivateNetwork) -> None: ...

    async def members(self, network_id: str) -> list[Sandbox]:
        """Oldest first, on whichever node they are."""

    async def reserve(self, sandbox: Sandbox) -> None:
        """Keep a sandbox's networks on this node, or refuse it because another has members of theirs."""

    async def place(self, copies: Sequence[Copy], start_here: StartCopies) -> list[Copy | AenvError]:
        """Start each copy whole, on this node or on another."""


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

    async def add(self, networks: Sequence[PrivateNetwork], commit_members: Callable[[], None]) -> None:
        with self._records.together():
            for network in networks:
                if self._catalog.get_meta(_KEY + network.key):
                    raise name_is_taken(network)
                self._catalog.set_meta(_KEY + network.key, network.model_dump_json())
            commit_members()

    async def remove(self, network: PrivateNetwork) -> None:
        self._catalog.delete_meta(_KEY + network.key)

    async def members(self, network_id: str) -> list[Sandbox]:
        return self._members.of(network_id)

    async def reserve(self, sandbox: Sandbox) -> None:
        """There is no other node."""

    async def place(self, copies: Sequence[Copy], start_here: StartCopies) -> list[Copy | AenvError]:
        return await start_here(copies)
