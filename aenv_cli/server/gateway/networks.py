"""A request goes to the node that has its network's members. The routes report a bad name."""

from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from aenv_cli.cluster import Cluster
from aenv_cli.cluster.schema import Member
from aenv_cli.errors import NotFound
from aenv_cli.runtime.private_networks import PrivateNetwork
from aenv_cli.runtime.projects import qualified
from aenv_cli.runtime.records import COMPOSE_PROJECT
from aenv_cli.server.docker.containers.request import Create
from aenv_cli.server.docker.networks import Connection
from aenv_cli.server.native.networks import JoinBody

_OURS = TypeAdapter(list[JoinBody])
# Long enough for the members that are asked for at once to reach their node.
_PIN_SECONDS = 30


def joins_of_container(body: dict[str, Any]) -> list[dict[str, str]]:
    """The networks in Docker's request for a container, in the words of our own request."""
    with suppress(ValidationError):
        asked = Create.model_validate(body)
        names = {asked.host_config.network_mode, *asked.networking_config.endpoints_config}
        return [{"network": name} for name in sorted(names - {"", "default", "bridge", "none"})]
    return []


def container_in(body: dict[str, Any]) -> tuple[str, ...]:
    with suppress(ValidationError):
        return (Connection.model_validate(body).container.removeprefix("/"),)
    return ()


async def a_member_of(cluster: Cluster, reference: str) -> tuple[str, ...]:
    """Return the ID of one member, whose owner has them all, or nothing."""
    with suppress(NotFound):
        presences = await cluster.networks.presences((await cluster.node.networks.find(reference)).id)
        return tuple(one.sandbox_id for one in presences[:1] if one.sandbox_id)
    return ()


async def networks_in(cluster: Cluster, body: dict[str, Any]) -> list[PrivateNetwork]:
    with suppress(ValidationError, NotFound):
        joins = _OURS.validate_python(body.get("networks", []))
        return [await cluster.node.networks.find(one.network) for one in joins]
    return []


async def node_with_members(cluster: Cluster, networks: list[PrivateNetwork]) -> Member | None:
    for network in networks:
        if presences := await cluster.networks.presences(network.id):
            # If that node is down, this one says so.
            return await cluster.members.living(presences[0].node) or cluster.lease.member
    return None


async def first_node_of(
    cluster: Cluster, network: PrivateNetwork, chosen: Member, *, is_local: bool
) -> Member:
    """Agree with the other gateways on a node for the first members of a network, or of a Compose project."""
    project, here = network.labels.get(COMPOSE_PROJECT), cluster.lease.member
    # Its other services may publish ports or bind paths of the caller's host.
    if project and is_local and not here.cordoned:
        return here
    pinned = await cluster.routing.pin(qualified(f"network {project or network.id}"), chosen, _PIN_SECONDS)
    return chosen if pinned.cordoned else pinned
