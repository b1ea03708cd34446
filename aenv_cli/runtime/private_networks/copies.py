"""Copies of a group of networks: their names and records, and their start."""

import asyncio
import re
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack

from aenv_cli.errors import AenvError
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.private_networks.directory import NetworkDirectory
from aenv_cli.runtime.private_networks.models import Copy, PrivateNetwork
from aenv_cli.runtime.private_networks.service import check_network_name
from aenv_cli.runtime.records import COMPOSE_PROJECT, Sandbox, check_name, new_id, now
from aenv_cli.runtime.sandbox.deadlines import deadline_in
from aenv_cli.runtime.sandbox.removal import Remover
from aenv_cli.runtime.sandbox.service import Sandboxes
from aenv_cli.runtime.tenancy import RunningQuota

# Starts copies on this node. Each starts or fails on its own.
StartCopies = Callable[[Sequence[Copy]], Awaitable[list[Copy | AenvError]]]
# Starts each copy whole, on this node or on another.
PlaceCopies = Callable[[Sequence[Copy], StartCopies], Awaitable[list[Copy | AenvError]]]


async def place_here(copies: Sequence[Copy], start_here: StartCopies) -> list[Copy | AenvError]:
    return await start_here(copies)


class Renaming:
    """Every name in a copy begins with the copy's own: network shop has db, and shop-1f3a9c07 has
    shop-1f3a9c07-db. For Compose that beginning is the project's name, so each copy is a project of its own.
    """

    def __init__(self, original: PrivateNetwork, name: str, names: Sequence[str]) -> None:
        self._old = original.labels.get(COMPOSE_PROJECT) or original.name
        stem = re.sub(r"-[0-9a-f]{8}$", "", self._old) if original.copied_from else self._old
        self._new = name or f"{stem}-{secrets.token_hex(4)}"
        self._names = names

    def name(self, name: str) -> str:
        rest = name.removeprefix(self._old)
        is_below = rest != name and rest[:1] in "-_" and rest[1:] not in self._names
        return self._new + rest if is_below else f"{self._new}-{name}"

    def labels(self, labels: dict[str, str]) -> dict[str, str]:
        return (
            labels | {COMPOSE_PROJECT: self.name(labels[COMPOSE_PROJECT])}
            if labels.get(COMPOSE_PROJECT)
            else labels
        )


def copy_of(
    networks: Sequence[PrivateNetwork],
    members: Sequence[tuple[Sandbox, Sandbox]],
    origin: str,
    name: str = "",
) -> Copy:
    """`members` pairs each original, for its name and memberships, with the record of its copy."""
    names = [one.name for one in networks] + [one.options.name for one, _ in members if one.options.name]
    renaming, project = Renaming(networks[0], name, names), members[0][1].project
    copies = {
        one.id: one.model_copy(
            update={
                "id": new_id(),
                "name": renaming.name(one.name),
                "project": project,
                "created_at": now(),
                "labels": renaming.labels(one.labels),
                "copied_from": origin or one.id,
            }
        )
        for one in networks
    }

    def member_of(original: Sandbox, copy: Sandbox) -> Sandbox:
        was = original.options
        memberships = tuple(
            one.model_copy(
                update={
                    "network_id": copies[one.network_id].id,
                    "network_name": copies[one.network_id].name,
                    "former_name": one.former_name or was.name or original.id[:12],
                }
            )
            for one in was.networks
        )
        own = {
            "name": was.name and renaming.name(was.name),
            "metadata": renaming.labels(copy.options.metadata),
            "networks": memberships,
            "egress": was.egress,
        }
        if not copy.is_stopped:  # Its first use wakes it, if the node dies before it has.
            copy = copy.but(idle=True, started_at=now(), end_at=deadline_in(copy.options.timeout))
        return copy.but(
            options=copy.options.model_copy(update=own), state="paused", machine=None, stored_id=""
        )

    copy = Copy(networks=tuple(copies.values()), members=tuple(member_of(*pair) for pair in members))
    for network in copy.networks:
        check_network_name(network.name)
    for member in copy.members:
        check_name(member.options.name or member.id)
    return copy


class Copies:
    def __init__(
        self,
        core: Core,
        sandboxes: Sandboxes,
        remover: Remover,
        quota: RunningQuota,
        directory: NetworkDirectory,
        node_id: str,
    ) -> None:
        self._records = core.records
        self._snapshots = core.snapshots
        self._supervisor = core.supervisor
        self._sandboxes = sandboxes
        self._remover = remover
        self._quota = quota
        self._directory = directory
        self._node_id = node_id

    async def start(self, copies: Sequence[Copy]) -> list[Copy | AenvError]:
        """Each starts whole, or leaves nothing. The caller pins the members' snapshots."""
        async with AsyncExitStack() as locks:
            failures = [await self._add(copy, locks) for copy in copies]
            by_snapshot = defaultdict[str, list[Sandbox]](list)
            for copy, failure in zip(copies, failures, strict=True):
                for member in copy.members:
                    if member.idle and not failure:
                        by_snapshot[member.snapshot_id].append(member)
            outcomes: dict[str, Sandbox | AenvError] = {}
            for started in await asyncio.gather(*(self._start(*pair) for pair in by_snapshot.items())):
                outcomes |= started
            return [
                failure or await self._finish(copy, outcomes)
                for copy, failure in zip(copies, failures, strict=True)
            ]

    async def _add(self, copy: Copy, locks: AsyncExitStack) -> AenvError | None:
        """All records come before any machine, so that the first member to run finds the others' names."""

        def commit_members() -> None:
            for member in copy.members:
                self._records.commit(member.but(node=self._node_id), f"copied into {copy.networks[0].name}")

        try:
            async with AsyncExitStack() as places:
                # From its commit on, a member counts as running, and its start would pass any quota.
                for member in filter(lambda one: one.idle, copy.members):
                    await places.enter_async_context(self._quota.admit(member, member.memory_mb))
                await self._directory.add(copy, commit_members)
        except AenvError as error:
            return error
        for member in sorted(copy.members, key=lambda one: one.id):
            await locks.enter_async_context(self._supervisor.locked(member.id))
        return None

    async def _start(self, snapshot_id: str, members: list[Sandbox]) -> dict[str, Sandbox | AenvError]:
        started = await self._sandboxes.start_children(members, self._snapshots.get(snapshot_id))
        return {member.id: outcome for member, outcome in zip(members, started, strict=True)}

    async def _finish(self, copy: Copy, outcomes: dict[str, Sandbox | AenvError]) -> Copy | AenvError:
        members = tuple(self._records.find(one.id) for one in copy.members)
        failure = next(
            (error for one in members if isinstance(error := outcomes.get(one.id), AenvError)), None
        )
        if failure is None:
            return Copy(networks=copy.networks, members=members)
        for member in members:
            await self._remover.remove(member)
        for network in copy.networks:
            await self._directory.remove(network)
        return failure
