"""Private networks: sandboxes that reach each other by name, and that are captured as one."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, Self

from aenv_cli.client.access import absolute_source, lend
from aenv_cli.client.connection import Connection
from aenv_cli.client.driver import awaitable, blocking
from aenv_cli.client.experiments import Selector, has_labels
from aenv_cli.client.models import Json, Progress, Snapshot, State, error_of, reference_of
from aenv_cli.client.sandbox import Sandbox
from aenv_cli.errors import AenvError, NotFound


class Member(NamedTuple):
    sandbox_id: str
    name: str
    state: State
    address: str
    # What its peers know it by, beside its name. In a copy, its name in the original comes first.
    aliases: tuple[str, ...]


@dataclass(frozen=True)
class Network:
    id: str
    name: str
    # Whether it has no way out.
    internal: bool
    subnet: str
    labels: Mapping[str, str] = field(hash=False)
    created_at: datetime
    # The ID of the network that it is a fork of, or of the snapshot that it was started from.
    copied_from: str
    members: tuple[Member, ...]
    # The names of its members' other networks.
    joined: tuple[str, ...]
    raw: Json = field(repr=False, compare=False)

    @classmethod
    def parse(cls, raw: Json) -> Self:
        return cls(
            id=raw["networkID"],
            name=raw["name"],
            internal=raw["internal"],
            subnet=raw["subnet"],
            labels=raw["labels"],
            created_at=datetime.fromisoformat(raw["createdAt"]),
            copied_from=raw["copiedFrom"],
            members=tuple(
                Member(one["sandboxID"], one["name"], one["state"], one["address"], tuple(one["aliases"]))
                for one in raw["members"]
            ),
            joined=tuple(raw["joined"]),
            raw=raw,
        )

    def member(self, name: str) -> Member:
        """Find a member by its name or an alias. In a copy, its name in the original serves too."""
        for member in self.members:
            if name in (member.name, *member.aliases):
                return member
        raise NotFound(f"network {self.name} has no member {name!r}")


Copies = list[Network]


class CopyFailed(AenvError):
    def __init__(self, started: Copies, errors: list[AenvError]) -> None:
        total = len(started) + len(errors)
        super().__init__(
            f"{len(errors)} of {total} copies did not start: {errors[0]}",
            hint=errors[0].hint,
            cause=errors[0].cause,
            blame=errors[0].blame,
        )
        self.started = started
        self.errors = errors


class Networks:
    """A network is given as itself, by its name, or by a unique prefix of its ID.

    A capture takes in every network that shares a member with it.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @blocking
    async def create(
        self, name: str, *, internal: bool = False, labels: Mapping[str, str] | None = None, subnet: str = ""
    ) -> Network:
        """The members of an `internal` one reach only each other."""
        body = {"name": name, "internal": internal, "labels": dict(labels or {}), "subnet": subnet}
        return Network.parse(await self._connection.acall("POST", "/networks", None, body))

    @blocking
    async def list(self, *, labels: Selector | None = None) -> Copies:
        """List them by name. A label whose value is None matches any value."""
        rows = await self._connection.acall("GET", "/networks")
        return [one for one in map(Network.parse, rows) if has_labels(one.labels, labels)]

    @blocking
    async def get(self, network: Network | str) -> Network:
        return Network.parse(await self._connection.acall("GET", "/network", _naming(network)))

    @blocking
    async def remove(self, network: Network | str, *, force: bool = False) -> None:
        """With `force`, its members are removed too. Without it, only stopped ones may be left."""
        await self._connection.acall("DELETE", "/network", _naming(network) | {"force": str(force)})

    @blocking
    async def connect(
        self,
        network: Network | str,
        sandbox: Sandbox | str,
        *,
        aliases: Sequence[str] = (),
        address: str = "",
    ) -> None:
        """Add a sandbox to a network, whether it runs or not."""
        body = _naming(network) | {"aliases": [*_each(aliases)], "address": address}
        await self._connection.acall("POST", "/sandbox/connect", _naming_sandbox(sandbox), body)

    @blocking
    async def disconnect(self, network: Network | str, sandbox: Sandbox | str) -> None:
        await self._connection.acall(
            "POST", "/sandbox/disconnect", _naming(network) | _naming_sandbox(sandbox)
        )

    @blocking
    async def pause(self, network: Network | str, *, sync: bool = False) -> Network:
        """Pause all members at one moment. With `sync`, return once that would survive a power cut."""
        return Network.parse(
            await self._connection.acall("POST", "/network/pause", _naming(network), {"sync": sync})
        )

    @blocking
    async def resume(self, network: Network | str, *, timeout: int | None = None) -> Network:
        body = {"timeout": timeout}
        return Network.parse(await self._connection.acall("POST", "/network/resume", _naming(network), body))

    @blocking
    async def snapshot(
        self,
        network: Network | str,
        name: str = "",
        *,
        sync: bool = False,
        labels: Mapping[str, str] | None = None,
        expires_in: int = 0,
    ) -> Snapshot:
        """Save all members as of one moment, in one snapshot. They go on."""
        body = {"name": name, "sync": sync, "labels": dict(labels or {}), "expiresIn": expires_in}
        return Snapshot.parse(
            await self._connection.acall("POST", "/network/snapshot", _naming(network), body)
        )

    @blocking
    async def fork(
        self,
        network: Network | str,
        count: int = 1,
        *,
        timeout: int | None = None,
        labels: Mapping[str, str] | None = None,
        partial: bool = False,
    ) -> Copies:
        """Start copies in which all members, and the connections between them, go on from one moment.

        If any fails, CopyFailed is raised and the others are removed. With `partial` they stay, in `started`.
        """
        body = {"count": count, "timeout": timeout, "labels": dict(labels or {})}
        return await self._copies(
            await self._connection.acall("POST", "/network/fork", _naming(network), body), partial
        )

    @blocking
    async def start(
        self,
        snapshot: Snapshot | str,
        count: int = 1,
        *,
        name: str = "",
        timeout: int | None = None,
        labels: Mapping[str, str] | None = None,
        partial: bool = False,
        progress: Progress | None = None,
    ) -> Copies:
        """Like `fork`, from a network's snapshot. One in a store is given by its URL."""
        target = absolute_source(reference_of(snapshot))
        body = {
            "target": target,
            "count": count,
            "name": name,
            "timeout": timeout,
            "labels": dict(labels or {}),
        }
        body["access"] = lend(self._connection, target)
        return await self._copies(
            await self._connection.aoperate("/networks/start", None, body, progress), partial
        )

    async def _copies(self, outcomes: Sequence[Json], partial: bool) -> Copies:
        started = [[*map(Network.parse, one["networks"])] for one in outcomes if "networks" in one]
        copies = [networks[0] for networks in started]
        if not (errors := [error_of(one["error"]) for one in outcomes if "error" in one]):
            return copies
        failure = CopyFailed(copies, errors)
        if not partial:
            for network in (one for networks in started for one in networks):
                with suppress(NotFound):
                    await awaitable(self.remove)(network, force=True)
            copies.clear()
        raise failure


def _each(texts: Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _naming(network: Network | str) -> Json:
    return {"network": network if isinstance(network, str) else network.id}


def _naming_sandbox(sandbox: Sandbox | str) -> Json:
    return {"sandbox": sandbox if isinstance(sandbox, str) else sandbox.reference}
