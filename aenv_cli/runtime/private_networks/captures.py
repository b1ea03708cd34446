"""A network as one: pause, resume, snapshot, fork, and the start from such a snapshot."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from aenv_cli.errors import AenvError, Conflict, InvalidInput, LimitExceeded
from aenv_cli.runtime.containers import Containers
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.private_networks.copies import Copies, PlaceCopies, copy_of
from aenv_cli.runtime.private_networks.groups import Groups
from aenv_cli.runtime.private_networks.models import Copy, PrivateNetwork
from aenv_cli.runtime.private_networks.saved import manifest_of, saved_in
from aenv_cli.runtime.private_networks.service import Networks
from aenv_cli.runtime.records import Sandbox, Snapshot, check_name
from aenv_cli.runtime.sandbox.deadlines import deadline_in
from aenv_cli.runtime.sandbox.errors import not_running
from aenv_cli.runtime.sandbox.service import FORK_LIMIT, Sandboxes, child_of
from aenv_cli.runtime.snapshot.service import derive
from aenv_cli.runtime.tasks import uninterruptible


class NetworkCaptures:
    """Each method takes in the networks that are joined to the given one by a shared member."""

    def __init__(
        self,
        core: Core,
        sandboxes: Sandboxes,
        containers: Containers,
        networks: Networks,
        groups: Groups,
        copies: Copies,
        place: PlaceCopies,
    ) -> None:
        self._settings = core.settings
        self._records = core.records
        self._snapshots = core.snapshots
        self._members = core.members
        self._sandboxes = sandboxes
        self._containers = containers
        self._networks = networks
        self._groups = groups
        self._copies = copies
        self._place = place

    @uninterruptible
    async def pause(self, reference: str, *, durable: bool = False) -> PrivateNetwork:
        network = await self._networks.find(reference)
        async with self._groups.locked(network.id) as group:
            await self._groups.pause(group, f"paused with network {network.name}")
        if durable:
            await asyncio.gather(*(self._sandboxes.make_durable(member.id) for member in group))
        return network

    @uninterruptible
    async def resume(self, reference: str, *, timeout: int | None = None) -> PrivateNetwork:
        """A crashed member goes back to its last snapshot, and a stopped one stays as it is."""

        async def resume(member: Sandbox) -> None:
            self._containers.keep_awake(member.id)
            _, was_paused = await self._sandboxes.resume(member.id, timeout=timeout)
            if not was_paused and timeout is not None:
                await self._sandboxes.set_deadline(member.id, deadline_in(timeout))

        network = await self._networks.find(reference)
        group = self._members.of(*self._members.joined_to([network.id]))
        resuming = (resume(member) for member in group if not member.is_stopped)
        for failure in filter(None, await asyncio.gather(*resuming, return_exceptions=True)):
            raise failure
        return network

    @uninterruptible
    async def snapshot(
        self, reference: str, *, name: str = "", labels: Mapping[str, str] | None = None, expires_in: int = 0
    ) -> Snapshot:
        """`labels` join the network's. `expires_in` is in seconds, and 0 is never."""
        if name:
            check_name(name)
        network = await self._networks.find(reference)
        marks = {"labels": {**network.labels, **(labels or {})}, "expires_at": deadline_in(expires_in)}
        added: list[Snapshot] = []

        def add() -> None:
            members = [self._records.find(one.id) for one in group]
            own = [self._snapshots.get(one.snapshot_id) for one in members]
            manifest = manifest_of(
                networks, [*zip(members, (one.manifest for one in own), strict=True)], **marks
            )
            size = sum(one.size for one in own if one.kind == "internal")
            names = (name,) if name else ()
            snapshot = Snapshot(
                manifest=manifest, kind="snapshot", project=network.project, names=names, size=size
            )
            added.append(self._snapshots.add(snapshot))

        async with self._groups.locked(network.id) as group:
            networks = await self._networks_of(network, group)
            await self._groups.checkpoint(group, sync=True, with_it=add)
        return self._snapshots.get(added[0].id)

    @uninterruptible
    async def fork(
        self,
        reference: str,
        count: int = 1,
        *,
        timeout: int | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> list[Copy | AenvError]:
        """`labels` join those of the new networks and of their members."""
        network = await self._networks.find(reference)
        async with self._groups.locked(network.id) as group:
            _check_count(count, len(group))
            networks = _labelled(await self._networks_of(network, group), labels)
            parents = await self._groups.checkpoint(group)
        copies = [
            copy_of(networks, [(one, child_of(one, timeout, labels)) for one in parents], "")
            for _ in range(count)
        ]
        with self._pinning(one.snapshot_id for one in parents):
            return await self._place(copies, self._copies.start)

    @uninterruptible
    async def start(
        self,
        snapshot: Snapshot,
        count: int = 1,
        *,
        name: str = "",
        timeout: int | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> list[Copy | AenvError]:
        """Start new networks from a network's snapshot."""
        if name and count > 1:
            raise InvalidInput("several copies cannot have one name", hint="leave the name out, or start one")
        saved = saved_in(snapshot, self._settings.subnet)
        _check_count(count, len(saved.members))
        networks = _labelled(saved.networks, labels)
        # With IDs of our own making: those in a pulled snapshot might name other snapshots.
        own = [
            self._snapshots.add_transient(derive(one, main=one.main, parent=None))
            for one in self._snapshots.get(snapshot.id).manifest.members
        ]

        def members() -> Iterator[tuple[Sandbox, Sandbox]]:
            for member, its_snapshot in zip(saved.members, own, strict=True):
                chosen = {"name": "", "metadata": {**member.metadata, **(labels or {})}}
                options = member.options.model_copy(
                    update=chosen | ({} if timeout is None else {"timeout": timeout})
                )
                new = self._sandboxes.new_record(its_snapshot, options, snapshot).but(main=member.main)
                yield new.but(id=member.id, options=new.options.model_copy(update={"name": member.name})), new

        copies = [copy_of(networks, list(members()), snapshot.id, name) for _ in range(count)]
        with self._pinning(one.id for one in own):
            return await self._place(copies, self._copies.start)

    async def _networks_of(self, network: PrivateNetwork, group: list[Sandbox]) -> list[PrivateNetwork]:
        """Return the networks that a copy has, the given one first. Refuse a group that cannot be copied."""
        if not group:
            raise Conflict(
                f"network {network.label} has no members",
                hint=f"`aenv start --network {network.label}` adds one",
            )
        for member in group:
            if member.state == "crashed":
                raise not_running(member)
        others = {one.network_id: one.network_name for member in group for one in member.options.networks}
        del others[network.id]
        return [network, *[await self._networks.named(one, network.project) for one in others.values()]]

    @contextmanager
    def _pinning(self, snapshot_ids: Iterable[str]) -> Iterator[None]:
        with ExitStack() as pins:
            for snapshot_id in snapshot_ids:
                pins.enter_context(self._snapshots.pinning(snapshot_id))
            yield


def _check_count(copies: int, members: int) -> None:
    if copies * members > FORK_LIMIT:
        raise LimitExceeded(
            f"{copies} copies of {members} members pass the limit of {FORK_LIMIT} sandboxes at once",
            hint="make them in several steps",
        )


def _labelled(networks: Sequence[PrivateNetwork], labels: Mapping[str, str] | None) -> list[PrivateNetwork]:
    return [one.model_copy(update={"labels": {**one.labels, **(labels or {})}}) for one in networks]
