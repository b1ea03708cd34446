"""Creating, finding and removing private networks, and a sandbox's joining and leaving them."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from ipaddress import IPv4Address

from aenv_cli.errors import AenvError, Conflict, InvalidInput, LimitExceeded, NotFound
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.private_networks import addresses
from aenv_cli.runtime.private_networks.directory import NetworkDirectory
from aenv_cli.runtime.private_networks.models import Copy, Join, PrivateNetwork
from aenv_cli.runtime.projects import current_project, qualified, sees
from aenv_cli.runtime.records import Membership, Sandbox, check_name, long_id, new_id, now
from aenv_cli.runtime.sandbox.service import Sandboxes
from aenv_cli.runtime.tasks import in_background, uninterruptible

# Docker's clients mean something else by these.
_PREDEFINED = ("bridge", "default", "host", "none")


def check_network_name(name: str) -> None:
    check_name(name)
    if name in _PREDEFINED:
        raise InvalidInput(f"{name!r} cannot be a network's name", hint="Docker's clients reserve it")


def _without(sandbox: Sandbox, network_id: str) -> Sandbox:
    rest = tuple(one for one in sandbox.options.networks if one.network_id != network_id)
    options = sandbox.options.model_copy(update={"networks": rest})
    return sandbox.but(options=options if rest else sandbox.options.without_networks())


class Networks:
    """A network is given by its name, or by a unique prefix of its ID."""

    def __init__(self, core: Core, sandboxes: Sandboxes, directory: NetworkDirectory) -> None:
        self._settings = core.settings
        self._records = core.records
        self._running = core.running
        self._supervisor = core.supervisor
        self._members = core.members
        self._sandboxes = sandboxes
        self._directory = directory
        # The memberships that are promised to sandboxes whose records do not have them yet.
        self._promised: list[Membership] = []
        self._leaving: set[str] = set()

    async def all(self) -> list[PrivateNetwork]:
        return [network for network in await self._directory.all() if sees(network.project)]

    async def find(self, reference: str) -> PrivateNetwork:
        if (named := await self._directory.get(qualified(reference))) and sees(named.project):
            return named
        begun = [one for one in await self.all() if reference and long_id(one.id).startswith(reference)]
        if len(begun) != 1:
            raise NotFound(f"network {reference} not found", hint="`aenv network ls` lists the networks")
        return begun[0]

    async def named(self, name: str, project: str) -> PrivateNetwork:
        """Find a network that a membership names."""
        if network := await self._directory.get(qualified(name, project)):
            return network
        raise NotFound(f"network {name} not found", hint="`aenv network ls` lists the networks")

    async def members_anywhere(self, network_id: str) -> list[Sandbox]:
        return self.members(network_id) or await self._directory.members(network_id)

    def members(self, network_id: str) -> list[Sandbox]:
        """Oldest first. In a cluster they are all on one node, and the others have none."""
        return self._members.of(network_id)

    @uninterruptible
    async def create(
        self, name: str, *, internal: bool = False, labels: Mapping[str, str] | None = None, subnet: str = ""
    ) -> PrivateNetwork:
        check_network_name(name)
        project = current_project()
        network = PrivateNetwork(
            id=new_id(),
            name=name,
            project=project,
            created_at=now(),
            labels=dict(labels or {}),
            internal=internal,
            subnet=addresses.parse_subnet(subnet, self._settings.subnet)
            if subnet
            else addresses.choose_subnet(one for one in await self.all() if one.project == project),
        )
        await self._directory.add(Copy(networks=(network,), members=()), lambda: None)
        return network

    @uninterruptible
    async def remove(self, reference: str, *, force: bool = False) -> PrivateNetwork:
        """Stopped members are disconnected, and others are a conflict. `force` removes them all."""
        network = await self.find(reference)
        with self._removing(network):
            members = self.members(network.id)
            if not force and (up := [one for one in members if not one.is_stopped]):
                names = ", ".join(one.options.name or one.id for one in up)
                raise Conflict(
                    f"network {network.label} has members: {names}",
                    hint=f"`aenv network rm --force {network.label}` removes them with it",
                )
            for member in members:
                with suppress(NotFound):
                    await (self._sandboxes.remove(member.id) if force else self._leave(member.id, network))
            await self._directory.remove(network)
        return network

    @contextmanager
    def _removing(self, network: PrivateNetwork) -> Iterator[None]:
        if network.id in self._leaving or any(one.network_id == network.id for one in self._promised):
            raise Conflict(f"network {network.label} is changing", hint="try again in a moment")
        self._leaving.add(network.id)
        try:
            yield
        finally:
            self._leaving.remove(network.id)

    @asynccontextmanager
    async def joining(
        self, joins: Sequence[Join], *, project: str | None = None
    ) -> AsyncIterator[tuple[Membership, ...]]:
        """Yield memberships for a sandbox's options. The block commits its record, or gives them up."""
        networks = [await self.find(join.network) for join in joins]
        for network in networks:
            if network.project != (current_project() if project is None else project):
                raise Conflict(f"network {network.label} takes only the sandboxes of its own project")
        async with AsyncExitStack() as promises:
            await promises.enter_async_context(self._directory.holding(networks))
            memberships = []
            for network, join in zip(networks, joins, strict=True):
                memberships.append(membership := self._membership(network, join))
                self._promised.append(membership)
                promises.callback(self._promised.remove, membership)
            self._check_together(memberships)
            yield tuple(memberships)

    def _check_together(self, memberships: Sequence[Membership], sandbox_id: str = "") -> None:
        addresses.check_together(memberships)
        group = self._members.of(*self._members.joined_to(one.network_id for one in memberships))
        if len([one for one in group if one.id != sandbox_id]) >= addresses.MEMBER_LIMIT:
            raise LimitExceeded(
                f"networks that share members have at most {addresses.MEMBER_LIMIT} members together",
                hint="remove some of them",
            )

    def _membership(self, network: PrivateNetwork, join: Join) -> Membership:
        if network.id in self._leaving:
            raise NotFound(f"network {network.label} is being removed")
        addresses.check_aliases(join.aliases)
        return Membership(
            network_id=network.id,
            network_name=network.name,
            address=addresses.choose_address(network, join.address, self._addresses_in(network)),
            internal=network.internal,
            aliases=tuple(dict.fromkeys(join.aliases)),
        )

    def _addresses_in(self, network: PrivateNetwork) -> set[IPv4Address]:
        held = (one for member in self.members(network.id) for one in member.options.networks)
        return {one.address.ip for one in (*held, *self._promised) if one.network_id == network.id}

    @uninterruptible
    async def connect(self, reference: str, join: Join) -> Sandbox:
        found = self._records.find(reference)
        # The lock comes second: in a cluster, joining may wait for a node that waits for this sandbox.
        async with (
            self.joining([join], project=found.project) as (membership,),
            self._supervisor.locked(found.id) as sandbox,
        ):
            self._check_together(networks := (*sandbox.options.networks, membership), sandbox.id)
            joined = sandbox.but(options=sandbox.options.model_copy(update={"networks": networks}))
            # The record comes first. After a kill the next node links a machine as its record says.
            joined = self._records.commit(joined, f"connected to network {membership.network_name}")
            try:
                await self._apply(joined)
            except AenvError:
                await self._apply(sandbox, is_checked=False)
                self._records.commit(sandbox, f"could not connect to network {membership.network_name}")
                raise
            return joined

    @uninterruptible
    async def disconnect(self, reference: str, network: str) -> Sandbox:
        return await self._leave(reference, await self.find(network))

    async def _leave(self, reference: str, network: PrivateNetwork) -> Sandbox:
        async with self._supervisor.locked(reference) as sandbox:
            if network.id not in sandbox.options.network_ids:
                raise Conflict(f"sandbox {sandbox.id} is not connected to network {network.label}")
            left = _without(sandbox, network.id)
            await self._apply(left, is_checked=False)
            return self._records.commit(left, f"disconnected from network {network.name}")

    async def drop(self, sandbox_id: str, membership: Membership, why: str) -> None:
        """Like `disconnect`, for a network that is no longer here. It does not wait for the guest."""

        async def unlink() -> None:
            with suppress(NotFound):
                async with self._supervisor.locked(sandbox_id) as sandbox:
                    await self._apply(sandbox, is_checked=False)

        async with self._supervisor.locked(sandbox_id) as sandbox:
            event = f"disconnected from network {membership.network_name}, {why}"
            self._records.commit(_without(sandbox, membership.network_id), event)
        in_background(unlink(), f"unlink sandbox {sandbox_id}")

    async def _apply(self, sandbox: Sandbox, *, is_checked: bool = True) -> None:
        """Bring the sandbox's machine, if it has one, in line with this record."""
        if not (instance := self._running.get(sandbox.id)):
            return
        is_checked = is_checked and not sandbox.is_stopped
        with self._members.starting(sandbox, instance.host) if is_checked else nullcontext():
            await instance.host.network.update(instance.name, sandbox.options.egress_in_force)
            await instance.join(self._members.peering(sandbox))
            if is_checked:
                self._members.check_agents(sandbox, instance)
