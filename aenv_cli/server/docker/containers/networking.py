"""Which networks a container is on. One that is on no private network is on `bridge`, or else on `none`."""

import hashlib
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from aenv_cli.errors import Conflict, Forbidden, InvalidInput
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.private_networks import Join, PrivateNetwork
from aenv_cli.runtime.records import Membership, Sandbox, long_id
from aenv_cli.runtime.tasks import uninterruptible
from aenv_cli.server.docker.containers import options
from aenv_cli.server.docker.containers.lookup import container_name, find_container, is_up
from aenv_cli.server.docker.containers.request import Create, Endpoint

CLOSED = EgressRules.parse(internet=False)
# In the options of a container that has left its last network: the egress rules that it gets back.
_FORMER_EGRESS = "dockerFormerEgress"
_NO_IPV6 = "a container has no IPv6"
_ENDPOINT = {
    "MacAddress": options.CONFIG["MacAddress"],
    "DriverOpts": options.refused("driver-opt", "the driver has no options"),
    "IPv6Gateway": options.refused("--ip6", _NO_IPV6),
}
_ADDRESSES = {
    "IPv6Address": options.refused("--ip6", _NO_IPV6),
    "LinkLocalIPs": options.refused("--link-local-ip", "a container has one address on each network"),
}


def _built_in(name: str, *, internal: bool) -> PrivateNetwork:
    identifier = hashlib.sha256(name.encode()).hexdigest()[:20]
    return PrivateNetwork(
        id=identifier, name=name, created_at=datetime.fromtimestamp(0, UTC), internal=internal
    )


BRIDGE, NONE = BUILT_IN = _built_in("bridge", internal=False), _built_in("none", internal=True)


async def find_network(node: Node, reference: str) -> PrivateNetwork:
    for network in BUILT_IN:
        if reference in (network.name, long_id(network.id), network.id[:12]):
            return network
    return await node.networks.find(reference)


def _built_in_of(container: Sandbox) -> PrivateNetwork:
    rules = container.options.egress
    return NONE if rules.denies_everything and not rules.allow else BRIDGE


def networks_of(container: Sandbox) -> dict[str, str]:
    """Each one's ID by its name. The first is Docker's `NetworkMode`."""
    built_in = _built_in_of(container)
    private = {one.network_name: one.network_id for one in container.options.networks}
    return private or {built_in.name: built_in.id}


def is_on(container: Sandbox, reference: str) -> bool:
    networks = networks_of(container)
    return reference in networks or any(long_id(one).startswith(reference) for one in networks.values())


def endpoints_of(container: Sandbox) -> dict[str, object]:
    def endpoint(network_id: str) -> dict[str, object]:
        shown: dict[str, object] = {"NetworkID": long_id(network_id), "IPPrefixLen": 0}
        shown |= dict.fromkeys(("IPAddress", "Gateway", "MacAddress", "GlobalIPv6Address"), "")
        shown |= dict.fromkeys(("Aliases", "IPAMConfig", "Links", "DriverOpts"))
        if member := container.options.membership(network_id):
            shown["Aliases"] = member.aliases or None
            shown["DNSNames"] = [*dict.fromkeys((container_name(container), *member.aliases))]
            if is_up(container):
                shown |= {
                    "IPAddress": str(member.address.ip),
                    "IPPrefixLen": member.address.network.prefixlen,
                }
        return shown

    return {name: endpoint(network_id) for name, network_id in networks_of(container).items()}


def _join(network: PrivateNetwork, endpoint: Endpoint) -> Join:
    options.check(endpoint.model_extra, _ENDPOINT, "NetworkingConfig")
    options.check(endpoint.ipam_config.model_extra, _ADDRESSES, "IPAMConfig")
    address = endpoint.ipam_config.ipv4_address or endpoint.ip_address
    if network in BUILT_IN and address:
        raise InvalidInput("user specified IP address is supported on user defined networks only")
    return Join(network=network.id, aliases=tuple(endpoint.aliases), address=address)


class Placement(NamedTuple):
    """Where a new container is to be."""

    joins: list[Join]
    # The name of a network that leaves it no way out, if it has none.
    closed_by: str
    links: list[str]


async def placement_for(node: Node, body: Create) -> Placement:
    mode, endpoints = body.host_config.network_mode, body.networking_config.endpoints_config
    if mode == "host" or mode.startswith("container:"):
        raise options.refusal(
            f"--network {mode}", "a container has a network of its own; --publish opens a port"
        )
    if body.network_disabled:
        return Placement([], NONE.name, [])
    asked: dict[str, tuple[PrivateNetwork, Endpoint]] = {}
    for reference, endpoint in ((mode, None), *endpoints.items()):
        if reference not in ("", "default"):
            network = await find_network(node, reference)
            asked[network.id] = network, endpoint or Endpoint()
    if NONE.id in asked and len(asked) > 1:
        raise InvalidInput("container cannot be connected to multiple networks with one of them being none")
    if BRIDGE.id in asked and len(asked) > 1:
        raise options.refusal("--network bridge beside another", "any network that is not internal leads out")
    joins = {network.id: _join(network, endpoint) for network, endpoint in asked.values()}
    networks = [network for network, _ in asked.values()]
    return Placement(
        [joins[network.id] for network in networks if network not in BUILT_IN],
        networks[0].name if networks and all(one.internal for one in networks) else "",
        [*body.host_config.links, *(link for _, endpoint in asked.values() for link in endpoint.links)],
    )


def known_hosts(
    node: Node, name: str, memberships: Sequence[Membership], links: Sequence[str]
) -> list[tuple[str, str]]:
    """The names for a container's /etc/hosts: its own, which need no name server then, and its links'."""
    hosts = {own: str(one.address.ip) for one in memberships[:1] for own in (name, *one.aliases) if own}
    for link in links:
        reference, _, alias = link.partition(":")
        theirs = find_container(node, reference).options
        shared = next(filter(None, (theirs.membership(one.network_id) for one in memberships)), None)
        if shared is None:
            raise options.refusal(f"--link {reference}", "put both containers on one --network of your own")
        hosts.setdefault((alias or reference).rpartition("/")[2], str(shared.address.ip))
    return list(hosts.items())


@uninterruptible
async def connect(node: Node, container: Sandbox, network: PrivateNetwork, endpoint: Endpoint) -> None:
    extra = dict(container.options.extra)
    join, former = _join(network, endpoint), extra.pop(_FORMER_EGRESS, None)
    if network.name in networks_of(container):
        raise Forbidden(
            f"endpoint with name {container_name(container)} already exists in network {network.name}"
        )
    if network == NONE or (NONE.name in networks_of(container) and former is None):
        raise InvalidInput("container cannot be connected to multiple networks with one of them being none")
    if endpoint.links:
        raise options.refusal("--link for a container that exists", "give the other one an --alias")
    if network != BRIDGE:
        await node.networks.connect(container.id, join)
    elif container.options.networks:
        raise options.refusal(
            "the network bridge beside another", "any network that is not internal leads out"
        )
    if former is not None and not network.internal:
        await node.sandboxes.set_egress(container.id, EgressRules.model_validate(former))
        await node.sandboxes.set_options(container.id, extra=extra)


@uninterruptible
async def disconnect(node: Node, container: Sandbox, network: PrivateNetwork) -> None:
    """The way out closes before the last network goes, so that no failure leaves it open."""
    networks = networks_of(container)
    if network.name not in networks or network == NONE:
        raise Conflict(f"container {long_id(container.id)} is not connected to network {network.name}")
    if len(networks) == 1:
        former = {_FORMER_EGRESS: container.options.egress.model_dump(mode="json")}
        if not container.options.is_internal:
            await node.sandboxes.set_egress(container.id, CLOSED)
        await node.sandboxes.set_options(container.id, extra=former | container.options.extra)
    if network != BRIDGE:
        await node.networks.disconnect(container.id, network.id)
