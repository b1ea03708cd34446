"""A network's snapshot: one manifest that holds its members' manifests.

So it is named, made durable, compacted, pushed, pulled and shared in a cluster like any snapshot.
"""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field

from aenv_cli.errors import CorruptData, InvalidInput
from aenv_cli.registry.documents import parse
from aenv_cli.registry.manifest import LayerChain, Manifest, Record
from aenv_cli.runtime.private_networks import addresses
from aenv_cli.runtime.private_networks.models import PrivateNetwork
from aenv_cli.runtime.records import MainProcess, Membership, Sandbox, SandboxOptions, Snapshot, new_id, now
from aenv_cli.runtime.sandbox.inheritance import with_options

_HINT = "take the snapshot again"


class SavedMember(Record):
    """What its manifest does not hold. It may come from anywhere, so it brings no host port or path."""

    id: str
    name: str = ""
    metadata: dict[str, str] = {}
    networks: tuple[Membership, ...] = Field(min_length=1)
    timeout: int = Field(ge=0, lt=1 << 31)
    on_timeout: Literal["pause", "pause-disk", "kill"]
    secure: bool = False
    private_ports: bool = False
    main: MainProcess | None = None

    @classmethod
    def of(cls, member: Sandbox) -> Self:
        kept = {name: value for name, value in member.options if name in cls.model_fields}
        return cls(id=member.id, main=member.main, **kept)

    @property
    def options(self) -> SandboxOptions:
        return SandboxOptions(**{name: value for name, value in self if name in SandboxOptions.model_fields})


class SavedNetworks(Record):
    version: Literal[1] = 1
    # The one that was asked for comes first.
    networks: tuple[PrivateNetwork, ...] = Field(min_length=1)
    # In the order of the manifest's members.
    members: tuple[SavedMember, ...]


def manifest_of(
    networks: Sequence[PrivateNetwork], members: Sequence[tuple[Sandbox, Manifest]], **marks: object
) -> Manifest:
    saved = SavedNetworks(
        networks=tuple(one.model_copy(update={"project": ""}) for one in networks),
        members=tuple(SavedMember.of(member) for member, _ in members),
    )
    manifests = tuple(with_options(manifest, member.options) for member, manifest in members)
    return Manifest(
        id=new_id(),
        created=now(),
        cpus=sum(one.cpus for one in manifests),
        memory_mb=sum(one.memory_mb for one in manifests),
        disk=LayerChain(size=sum(one.disk.size for one in manifests)),
        architecture=manifests[0].architecture,
        members=manifests,
        networks=saved.model_dump_json(),
    ).model_copy(update=marks)


def saved_in(snapshot: Snapshot, slots: str) -> SavedNetworks:
    """Read a snapshot's networks, and check them like a user's. `slots` is the node's setting `subnet`."""
    manifest, what = snapshot.manifest, f"the networks of snapshot {snapshot.label}"
    if not manifest.members:
        raise InvalidInput(
            f"{snapshot.label} is not a network's snapshot", hint=f"`aenv start {snapshot.label}` starts it"
        )
    saved = parse(SavedNetworks, manifest.networks.encode(), what, hint=_HINT)
    subnets = {one.id: addresses.parse_subnet(str(one.subnet), slots) for one in saved.networks}
    memberships = [one for member in saved.members for one in member.networks]
    if (
        len(saved.members) != len(manifest.members)
        or len(subnets) != len(saved.networks)
        or any(one.address.network != subnets.get(one.network_id) for one in memberships)
        or len({(one.network_id, one.address) for one in memberships}) != len(memberships)
    ):
        raise CorruptData(f"{what} do not match its members", hint=_HINT)
    for member in saved.members:
        addresses.check_together(member.networks)
    return saved
