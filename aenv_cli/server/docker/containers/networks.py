"""The routes about networks and volumes that Compose needs for a project of one service."""

from fastapi import Response

from aenv_cli.errors import Forbidden, NotFound, Unsupported
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.private_networks import PrivateNetwork
from aenv_cli.runtime.records import check_name, long_id
from aenv_cli.server.context import NodeDep
from aenv_cli.server.docker.containers import options
from aenv_cli.server.docker.containers.listing import matching
from aenv_cli.server.docker.containers.lookup import container_name
from aenv_cli.server.docker.containers.networking import BRIDGE, NONE, every_network, find_network, members_of
from aenv_cli.server.docker.parameters import FiltersDep, parse_time, timestamp
from aenv_cli.server.docker.routing import Body, docker_router
from aenv_cli.server.errors import json_response
from aenv_cli.server.views import Text

router = docker_router()

_FIXED = "every container has the same addresses"
_OPTIONS = {
    "CheckDuplicate": options.honoured(),
    "Attachable": options.meaningless("--attachable"),
    "EnableIPv4": options.meaningless("--ipv4"),
    "Driver": options.refused("--driver", "the one driver is bridge", unless=("bridge",)),
    "Scope": options.refused("--scope", "the one scope is local", unless=("local",)),
    "IPAM": options.refused("--subnet", _FIXED, unless=({}, {"Driver": "default"})),
    "EnableIPv6": options.refused("--ipv6", _FIXED),
    "Options": options.refused("--opt", "the driver has no options"),
}


class NewNetwork(Body):
    name: Text
    internal: bool = False
    labels: dict[Text, Text] = {}


def _driver(network: PrivateNetwork) -> str:
    return "null" if network == NONE else "bridge"


def _shown(network: PrivateNetwork) -> dict[str, object]:
    return {
        "Name": network.name,
        "Id": long_id(network.id),
        "Created": timestamp(network.created_at),
        "Scope": "local",
        "Driver": _driver(network),
        "EnableIPv6": False,
        "IPAM": {"Driver": "default", "Options": None, "Config": []},
        "Internal": network.internal,
        "Attachable": False,
        "Ingress": False,
        "Containers": {},
        "Options": {},
        "Labels": network.labels,
    }


@router.get("/networks")
async def list_networks(node: NodeDep, filters: FiltersDep) -> Response:
    filters.allow("driver", "id", "label", "name", "scope", "type")

    def passes(network: PrivateNetwork) -> bool:
        return (
            filters.passes_labels(network.labels)
            and filters.passes("name", lambda pattern: matching(pattern)(network.name))
            and filters.passes("id", long_id(network.id).startswith)
            and filters.passes("driver", _driver(network).__eq__)
            and filters.passes("scope", "local".__eq__)
            and filters.passes("type", ("builtin" if network in (BRIDGE, NONE) else "custom").__eq__)
        )

    return json_response([_shown(network) for network in await every_network(node) if passes(network)])


@router.post("/networks/create")
async def create(body: NewNetwork, node: NodeDep) -> Response:
    options.check(body.model_extra, _OPTIONS, "Network")
    check_name(body.name)
    if body.name in (BRIDGE.name, NONE.name, "host", "default"):
        raise Forbidden(f"operation is not permitted on predefined {body.name} network")
    network = await node.networks.create(body.name, internal=body.internal, labels=body.labels)
    return json_response({"Id": long_id(network.id), "Warning": ""}, 201)


@router.post("/networks/prune")
async def prune(node: NodeDep, filters: FiltersDep) -> Response:
    filters.allow("label", "label!", "until")
    edges = [edge for text in filters["until"] if (edge := parse_time(text))]
    unused = [
        network.label
        for network in await node.networks.all()
        if filters.passes_labels(network.labels)
        and all(network.created_at < edge for edge in edges)
        and not members_of(node, network.id)
    ]
    for name in unused:
        await node.networks.remove(name)
    return json_response({"NetworksDeleted": unused or None})


def _members(node: Node, network: PrivateNetwork) -> dict[str, object]:
    return {long_id(one.id): {"Name": container_name(one)} for one in members_of(node, network.id)}


@router.get("/networks/{reference}")
async def inspect(reference: str, node: NodeDep) -> Response:
    network = await find_network(node, reference)
    return json_response(_shown(network) | {"Containers": _members(node, network)})


@router.delete("/networks/{reference}", status_code=204)
async def remove(reference: str, node: NodeDep) -> None:
    network = await find_network(node, reference)
    if network in (BRIDGE, NONE):
        raise Forbidden(f"{network.name} is a pre-defined network and cannot be removed")
    if _members(node, network):
        raise Forbidden(f"error while removing network: network {network.name} has active endpoints")
    await node.networks.remove(network.id)


@router.get("/volumes")
async def list_volumes() -> Response:
    return json_response({"Volumes": [], "Warnings": None})


@router.post("/volumes/create")
async def create_volume() -> None:
    raise Unsupported("aenv does not offer volumes", hint="`docker cp` copies files in and out")


@router.post("/volumes/prune")
async def prune_volumes() -> Response:
    return json_response({"VolumesDeleted": None, "SpaceReclaimed": 0})


@router.api_route("/volumes/{name}", methods=["GET", "DELETE"])
async def no_such_volume(name: str) -> None:
    raise NotFound(f"get {name}: no such volume")
