"""The routes about networks."""

from contextlib import suppress
from ipaddress import IPv4Network

from fastapi import Request, Response
from pydantic import Field

from aenv_cli.errors import Conflict, Forbidden, NotFound
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.private_networks import PrivateNetwork
from aenv_cli.runtime.projects import current_project
from aenv_cli.runtime.records import Sandbox, long_id
from aenv_cli.server.context import NodeDep
from aenv_cli.server.dispatch import About, Dispatch
from aenv_cli.server.docker.containers import networking, options
from aenv_cli.server.docker.containers.listing import matching
from aenv_cli.server.docker.containers.lookup import container_name, every_container, find_container, is_up
from aenv_cli.server.docker.containers.networking import BUILT_IN, NONE, find_network, networks_of
from aenv_cli.server.docker.containers.request import Endpoint
from aenv_cli.server.docker.parameters import FiltersDep, parse_time, timestamp
from aenv_cli.server.docker.routing import Body, docker_router
from aenv_cli.server.errors import json_response
from aenv_cli.server.views import Text

router = docker_router()
_WITH_CONTAINER = Dispatch(About.CONTAINER_IN_BODY, by=())

_NO_OPTIONS = options.refused("--opt", "the driver has no options")
_OPTIONS = {
    "CheckDuplicate": options.honoured(),
    "Attachable": options.meaningless("--attachable"),
    "EnableIPv4": options.meaningless("--ipv4"),
    "Driver": options.refused("--driver", "the one driver is bridge", unless=("bridge",)),
    "Scope": options.refused("--scope", "the one scope is local", unless=("local",)),
    "EnableIPv6": options.refused("--ipv6", "a container has no IPv6"),
    "Options": _NO_OPTIONS,
}
_IPAM = {
    "Driver": options.refused("--ipam-driver", "the one driver is default", unless=("default",)),
    "Options": _NO_OPTIONS,
}
_POOL = {
    "IPRange": options.refused("--ip-range", "containers get the first free addresses of the subnet"),
    "AuxiliaryAddresses": options.refused("--aux-address", "only containers have addresses"),
}


class Pool(Body):
    subnet: Text = ""
    gateway: Text = ""


class Ipam(Body):
    config: list[Pool] = Field(default=[], max_length=1)


class NewNetwork(Body):
    name: Text
    internal: bool = False
    labels: dict[Text, Text] = {}
    ipam: Ipam = Field(default=Ipam(), alias="IPAM")

    def subnet(self) -> str:
        options.check(self.ipam.model_extra, _IPAM, "IPAM")
        pool = next(iter(self.ipam.config), Pool())
        options.check(pool.model_extra, _POOL, "IPAM.Config")
        with suppress(ValueError, IndexError):  # The service says what is wrong with a subnet.
            if pool.gateway and not (pool.subnet and pool.gateway == str(IPv4Network(pool.subnet)[1])):
                raise options.refusal(f"--gateway {pool.gateway}", "it is the subnet's first address")
        return pool.subnet


class Connection(Body):
    container: Text
    endpoint_config: Endpoint = Endpoint()


def _driver(network: PrivateNetwork) -> str:
    return "null" if network == NONE else "bridge"


def _shown(network: PrivateNetwork) -> dict[str, object]:
    pools = [] if network in BUILT_IN else [{"Subnet": str(network.subnet), "Gateway": str(network.gateway)}]
    return {
        "Name": network.label,
        "Id": long_id(network.id),
        "Created": timestamp(network.created_at),
        "Scope": "local",
        "Driver": _driver(network),
        "EnableIPv6": False,
        "IPAM": {"Driver": "default", "Options": None, "Config": pools},
        "Internal": network.internal,
        "Attachable": False,
        "Ingress": False,
        "Containers": {},
        "Options": {},
        "Labels": network.labels,
    }


def _member(container: Sandbox, network: PrivateNetwork) -> dict[str, str]:
    membership = container.options.membership(network.id)
    address = str(membership.address) if membership else ""
    return {"Name": container_name(container), "IPv4Address": address, "IPv6Address": "", "MacAddress": ""}


async def _own_networks(node: Node) -> list[PrivateNetwork]:
    """Compose takes a network for its own by its labels, so the operator gets none of a project's."""
    return [network for network in await node.networks.all() if network.project == current_project()]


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
            and filters.passes("type", ("builtin" if network in BUILT_IN else "custom").__eq__)
        )

    return json_response([_shown(one) for one in (*BUILT_IN, *await _own_networks(node)) if passes(one)])


@router.post("/networks/create")
async def create(body: NewNetwork, node: NodeDep) -> Response:
    options.check(body.model_extra, _OPTIONS, "Network")
    if body.name in ("bridge", "none", "host", "default"):
        raise Forbidden(f"operation is not permitted on predefined {body.name} network")
    network = await node.networks.create(
        body.name, internal=body.internal, labels=body.labels, subnet=body.subnet()
    )
    return json_response({"Id": long_id(network.id), "Warning": ""}, 201)


@router.post("/networks/prune")
async def prune(node: NodeDep, filters: FiltersDep) -> Response:
    filters.allow("label", "label!", "until")
    edges = [edge for text in filters["until"] if (edge := parse_time(text))]
    removed = []
    for network in await _own_networks(node):
        if filters.passes_labels(network.labels) and all(network.created_at < edge for edge in edges):
            with suppress(Conflict, NotFound):
                removed.append((await node.networks.remove(network.id)).name)
    return json_response({"NetworksDeleted": removed or None})


@router.get("/networks/{reference}")
async def inspect(reference: str, request: Request, node: NodeDep) -> Response:
    network = await find_network(node, reference)
    members = {
        long_id(one.id): _member(one, network)
        for one in await every_container(request)
        if is_up(one) and network.id in networks_of(one).values()
    }
    return json_response(_shown(network) | {"Containers": members})


@router.delete("/networks/{reference}", status_code=204)
@Dispatch(About.NETWORK, by=("reference",))
async def remove(reference: str, node: NodeDep) -> None:
    network = await find_network(node, reference)
    if network in BUILT_IN:
        raise Forbidden(f"{network.name} is a pre-defined network and cannot be removed")
    if not all(one.is_stopped for one in node.networks.members(network.id)):
        raise Forbidden(f"error while removing network: network {network.name} has active endpoints")
    await node.networks.remove(network.id)


@router.post("/networks/{reference}/connect")
@_WITH_CONTAINER
async def connect(reference: str, body: Connection, node: NodeDep) -> Response:
    network = await find_network(node, reference)
    await networking.connect(node, find_container(node, body.container), network, body.endpoint_config)
    return Response()


@router.post("/networks/{reference}/disconnect")
@_WITH_CONTAINER
async def disconnect(reference: str, body: Connection, node: NodeDep) -> Response:
    network = await find_network(node, reference)
    await networking.disconnect(node, find_container(node, body.container), network)
    return Response()
