"""Which network a container is on. No container can reach another, so a named network takes one at a time."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Self
from weakref import WeakValueDictionary

from pydantic import JsonValue

from aenv_cli.errors import Conflict, NotFound
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.private_networks import PrivateNetwork
from aenv_cli.runtime.records import Sandbox, long_id
from aenv_cli.server.docker.containers import options
from aenv_cli.server.docker.containers.lookup import container_name, is_up
from aenv_cli.server.docker.containers.request import Create

# In a sandbox's options, which a snapshot does not keep: what starts from that is no member.
_KEY = "dockerNetwork"
_LOCKS = WeakValueDictionary[str, asyncio.Lock]()
_ONE_MEMBER = "containers cannot reach each other; run the services in one container"
_ENDPOINT = {
    "IPAMConfig": options.refused("--ip", "every container has the same address", unless=({},)),
    "IPAddress": options.refused("--ip", "every container has the same address"),
    "MacAddress": options.CONFIG["MacAddress"],
    "Links": options.HOST_CONFIG["Links"],
    "DriverOpts": options.refused("driver-opt", "the driver has no options"),
}


def _built_in(name: str, *, internal: bool) -> PrivateNetwork:
    identifier = hashlib.sha256(name.encode()).hexdigest()[:20]
    return PrivateNetwork(
        id=identifier, name=name, created_at=datetime.fromtimestamp(0, UTC), internal=internal
    )


BRIDGE, NONE = _built_in("bridge", internal=False), _built_in("none", internal=True)


async def every_network(node: Node) -> list[PrivateNetwork]:
    return [BRIDGE, NONE, *await node.networks.all()]


async def find_network(node: Node, reference: str) -> PrivateNetwork:
    networks = [BRIDGE, NONE] if reference in (BRIDGE.name, NONE.name) else await every_network(node)
    found = [one for one in networks if one.name == reference]
    found = found or [one for one in networks if long_id(one.id).startswith(reference)]
    if len(found) != 1:
        raise NotFound(f"network {reference} not found")
    return found[0]


class Membership(Record):
    id: str
    name: str
    aliases: tuple[str, ...] = ()

    @classmethod
    def of(cls, container: Sandbox) -> Self:
        """A fork keeps its parent's way out, or the lack of one, but is not on its named network."""
        if (kept := container.options.extra.get(_KEY)) and not container.forked_from:
            return cls.model_validate(kept)
        rules = container.options.egress
        network = NONE if rules.denies_everything and not rules.allow else BRIDGE
        return cls(id=network.id, name=network.name)

    @property
    def is_named(self) -> bool:
        return self.id not in (BRIDGE.id, NONE.id)

    def as_extra(self) -> dict[str, JsonValue]:
        return {_KEY: self.model_dump(mode="json")} if self.is_named else {}

    def is_called(self, reference: str) -> bool:
        return reference == self.name or long_id(self.id).startswith(reference)

    def endpoints(self) -> dict[str, object]:
        # The host has no route to a guest's address.
        addresses = dict.fromkeys(("IPAddress", "Gateway", "MacAddress"), "")
        unset = dict.fromkeys(("IPAMConfig", "Links", "DriverOpts"))
        return {
            self.name: {"NetworkID": long_id(self.id), "Aliases": self.aliases or None} | addresses | unset
        }


async def network_for(node: Node, body: Create) -> tuple[PrivateNetwork, Membership]:
    mode, endpoints = body.host_config.network_mode, body.networking_config.endpoints_config
    if mode == "host" or mode.startswith("container:"):
        raise options.refusal(
            f"--network {mode}", "a container has a network of its own; --publish opens a port"
        )
    if body.network_disabled:
        return NONE, Membership(id=NONE.id, name=NONE.name)
    asked = {one: await find_network(node, one) for one in (mode, *endpoints) if one not in ("", "default")}
    network, *others = {one.id: one for one in asked.values()}.values() or [BRIDGE]
    if others:
        raise options.refusal(
            f"--network {others[0].name} beside {network.name}", "a container has one network"
        )
    aliases = []
    for endpoint in filter(None, endpoints.values()):
        options.check(endpoint.model_extra, _ENDPOINT, "NetworkingConfig")
        aliases += endpoint.aliases
    is_named = network not in (BRIDGE, NONE)
    return network, Membership(
        id=network.id, name=network.name, aliases=(*dict.fromkeys(aliases),) * is_named
    )


def members_of(node: Node, network_id: str) -> list[Sandbox]:
    containers = (one for one in node.sandboxes.by_start() if one.main and is_up(one))
    return [one for one in containers if Membership.of(one).id == network_id]


@asynccontextmanager
async def joining_network(node: Node, container: Sandbox) -> AsyncIterator[None]:
    """A second member would look for the first by its name, and never find it."""
    network = Membership.of(container)
    if not network.is_named:
        yield
        return
    async with _LOCKS.setdefault(network.id, asyncio.Lock()):
        for other in members_of(node, network.id):
            if other.id != container.id:
                raise Conflict(
                    f"aenv cannot honour a second container on the network {network.name}, "
                    f"beside {container_name(other)}",
                    hint=_ONE_MEMBER,
                )
        yield
