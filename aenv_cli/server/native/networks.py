"""Private networks, and their capture as one."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from functools import partial

from fastapi import Request, Response
from pydantic import Field

from aenv_cli.errors import AenvError
from aenv_cli.registry.access import LentAccess
from aenv_cli.registry.progress import Progress
from aenv_cli.registry.reference import is_snapshot_url
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.private_networks import Copy, Join, PrivateNetwork
from aenv_cli.runtime.records import Sandbox, Status
from aenv_cli.server.context import NodeDep, access_for
from aenv_cli.server.control.creation import Seconds
from aenv_cli.server.dispatch import NEW_SANDBOX, About, Dispatch
from aenv_cli.server.errors import error_body
from aenv_cli.server.native.routing import (
    Body,
    Described,
    Reference,
    SandboxId,
    describe,
    describe_saved,
    find_snapshot,
    native_router,
)
from aenv_cli.server.native.streams import jsonable, with_progress
from aenv_cli.server.views import SnapshotInfo, Text, Wire

router = native_router()
_WITH_MEMBERS = Dispatch(About.NETWORK, by=("network",), uses_snapshots=True)


class JoinBody(Body):
    network: Text
    aliases: list[Text] = Field(default_factory=list)
    # Empty for the first free one.
    address: Text = ""

    @property
    def join(self) -> Join:
        return Join(network=self.network, aliases=tuple(self.aliases), address=self.address)


class NewNetwork(Body):
    name: Text
    internal: bool = False
    labels: dict[Text, Text] = Field(default_factory=dict)
    subnet: Text = ""


class PauseNetwork(Body):
    sync: bool = False


class ResumeNetwork(Body):
    timeout: Seconds | None = None


class ForkNetwork(ResumeNetwork):
    count: int = Field(default=1, ge=1)
    # They join those of the networks and of their members.
    labels: dict[Text, Text] = Field(default_factory=dict)


class StartNetwork(ForkNetwork):
    target: Text
    name: Text = ""
    access: LentAccess = LentAccess()


class SnapshotNetwork(PauseNetwork):
    name: Text = ""
    labels: dict[Text, Text] = Field(default_factory=dict)
    # 0 is never.
    expires_in: Seconds = 0


class NetworkMember(Wire):
    sandbox_id: str
    name: str
    state: Status
    address: str
    # What its peers know it by, beside its name.
    aliases: list[str]


class NetworkInfo(Wire):
    network_id: str
    name: str
    internal: bool
    subnet: str
    labels: dict[str, str]
    created_at: datetime
    copied_from: str
    members: list[NetworkMember]
    # The other networks of those members.
    joined: list[str]

    @classmethod
    def of(cls, network: PrivateNetwork, sandboxes: Sequence[Sandbox]) -> "NetworkInfo":
        members = [(one, own) for one in sandboxes if (own := one.options.membership(network.id))]
        joined = {other.network_name for one, _ in members for other in one.options.networks}
        return cls(
            network_id=network.id,
            name=network.label,
            internal=network.internal,
            subnet=str(network.subnet),
            labels=network.labels,
            created_at=network.created_at,
            copied_from=network.copied_from,
            members=[
                NetworkMember(
                    sandbox_id=one.id,
                    name=one.options.name,
                    state=one.status,
                    address=str(own.address.ip),
                    aliases=[*filter(None, dict.fromkeys((own.former_name, *own.aliases)))],
                )
                for one, own in members
            ],
            joined=sorted(joined - {network.name}),
        )


async def _info(node: Node, network: PrivateNetwork) -> NetworkInfo:
    return NetworkInfo.of(network, await node.networks.members_anywhere(network.id))


def _outcomes(copies: Sequence[Copy | AenvError]) -> list[dict[str, object]]:
    return [
        {"error": error_body(copy)}
        if isinstance(copy, AenvError)
        else {"networks": [jsonable(NetworkInfo.of(one, copy.members)) for one in copy.networks]}
        for copy in copies
    ]


@router.post("/networks", status_code=201)
async def create(body: NewNetwork, node: NodeDep) -> NetworkInfo:
    return NetworkInfo.of(await node.networks.create(**body.model_dump(by_alias=False)), [])


@router.get("/networks")
async def list_networks(node: NodeDep) -> list[NetworkInfo]:
    return await asyncio.gather(*map(partial(_info, node), await node.networks.all()))


@router.get("/network")
async def get(network: Reference, node: NodeDep) -> NetworkInfo:
    return await _info(node, await node.networks.find(network))


@router.delete("/network", status_code=204)
@_WITH_MEMBERS
async def remove(network: Reference, node: NodeDep, force: bool = False) -> None:
    """With `force`, its members are removed too."""
    await node.networks.remove(network, force=force)


@router.post("/network/pause")
@_WITH_MEMBERS
async def pause(network: Reference, body: PauseNetwork, node: NodeDep) -> NetworkInfo:
    return await _info(node, await node.network_captures.pause(network, durable=body.sync))


@router.post("/network/resume")
@_WITH_MEMBERS
async def resume(network: Reference, body: ResumeNetwork, node: NodeDep) -> NetworkInfo:
    return await _info(node, await node.network_captures.resume(network, timeout=body.timeout))


@router.post("/network/snapshot")
@_WITH_MEMBERS
async def snapshot(network: Reference, body: SnapshotNetwork, node: NodeDep) -> SnapshotInfo:
    saved = await node.network_captures.snapshot(
        network, name=body.name, labels=body.labels, expires_in=body.expires_in
    )
    return await describe_saved(node, saved, sync=body.sync)


@router.post("/network/fork")
@_WITH_MEMBERS
async def fork(network: Reference, body: ForkNetwork, node: NodeDep) -> list[dict[str, object]]:
    """Each item holds an `error`, or a copy's `networks`: first that of this one, then those joined to it."""
    copies = await node.network_captures.fork(network, body.count, timeout=body.timeout, labels=body.labels)
    return _outcomes(copies)


@router.post("/networks/start")
@NEW_SANDBOX
async def start(body: StartNetwork, node: NodeDep, request: Request) -> Response:
    """Stream the progress of a pull, if the target is in a store, and then the items that a fork gives."""

    async def work(progress: Progress) -> object:
        if is_snapshot_url(body.target):
            found = await node.templates.resolve(
                body.target, access_for(request, body.access), progress, pull=True
            )
        else:
            found = await find_snapshot(node, body.target)
        copies = await node.network_captures.start(
            found, body.count, name=body.name, timeout=body.timeout, labels=body.labels
        )
        return _outcomes(copies)

    return with_progress(work)


@router.post("/sandbox/connect")
async def connect(sandbox: SandboxId, body: JoinBody, node: NodeDep) -> Described:
    return describe(node, await node.networks.connect(sandbox, body.join))


@router.post("/sandbox/disconnect")
async def disconnect(sandbox: SandboxId, network: Reference, node: NodeDep) -> Described:
    return describe(node, await node.networks.disconnect(sandbox, network))
