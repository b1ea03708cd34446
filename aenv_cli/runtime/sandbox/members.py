"""Which sandboxes share a private network, and what that means for the start of their machines."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from ipaddress import IPv4Address

from aenv_cli.errors import Unsupported
from aenv_cli.runtime.agent import AgentTooOld
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.machine.running import RunningMachines
from aenv_cli.runtime.machine.services import HostServices
from aenv_cli.runtime.network import Peering
from aenv_cli.runtime.records import Membership, Sandbox
from aenv_cli.runtime.sandbox.records import SandboxRecords

# The accelerator of the stand-in VMMs, whose machines send no packets.
_NO_GUESTS = "none"


class Members:
    def __init__(self, records: SandboxRecords, running: RunningMachines) -> None:
        self._records = records
        self._running = running
        self._of_network: dict[str, set[str]] = {}
        self._of_sandbox: dict[str, set[str]] = {}
        self._starting: dict[str, Sandbox] = {}
        records.on_change.add(self._follow)
        for sandbox in records.with_networks():
            self._follow(sandbox.id, sandbox)

    def _follow(self, sandbox_id: str, sandbox: Sandbox | None) -> None:
        for network in self._of_sandbox.pop(sandbox_id, ()):
            self._of_network[network].remove(sandbox_id)
            if not self._of_network[network]:
                del self._of_network[network]
        if sandbox and sandbox.options.networks:
            self._of_sandbox[sandbox_id] = sandbox.options.network_ids
            for network in sandbox.options.network_ids:
                self._of_network.setdefault(network, set()).add(sandbox_id)

    def of(self, *networks: str) -> list[Sandbox]:
        """The members of these networks, oldest first."""
        ids = {one for network in networks for one in self._of_network.get(network, ())}
        return sorted(filter(None, map(self._records.get, ids)), key=lambda one: (one.created_at, one.id))

    def joined_to(self, networks: Iterable[str]) -> set[str]:
        """Return these networks, and all that a chain of shared members leads to."""
        found, waiting = set(), list(networks)
        while waiting:
            if (network := waiting.pop()) not in found:
                found.add(network)
                waiting += (
                    one for member in self._of_network.get(network, ()) for one in self._of_sandbox[member]
                )
        return found

    def group_of(self, sandbox_id: str) -> list[Sandbox]:
        """The sandboxes that are captured and moved with this one, itself too. Empty if it is no member."""
        return self.of(*self.joined_to(self._of_sandbox.get(sandbox_id, ())))

    def one_of_each_group(self, sandbox_ids: Iterable[str]) -> list[str]:
        """Leave out those that are in the group of an earlier one."""
        firsts, covered = [], set[str]()
        for sandbox_id in sandbox_ids:
            if sandbox_id not in covered:
                firsts.append(sandbox_id)
                covered.update(one.id for one in self.group_of(sandbox_id))
        return firsts

    def has_live_peers(self, sandbox_id: str) -> bool:
        return any(
            one.is_live and one.id != sandbox_id for one in self.of(*self._of_sandbox.get(sandbox_id, ()))
        )

    def peering(self, sandbox: Sandbox) -> Peering:
        endpoints = tuple((one.network_id, one.address) for one in sandbox.options.networks)
        return Peering(endpoints, partial(self._resolve, sandbox)) if endpoints else Peering()

    def _resolve(self, asker: Sandbox, name: str) -> list[IPv4Address]:
        """The first of its networks that knows a name answers. Several members may share an alias."""
        # Its first process runs before its record says so.
        for own in asker.options.networks:
            members = self.of(own.network_id)
            itself = next((one for one in members if one.id == asker.id), asker)
            found = [
                membership.address.ip
                for member in (itself, *(one for one in members if one.id != asker.id and not one.is_stopped))
                if (membership := member.options.membership(own.network_id))
                and name in _names_of(member, membership)
            ]
            if found:
                return found
        return []

    @contextmanager
    def starting(self, sandbox: Sandbox, host: HostServices) -> Iterator[None]:
        """Surround what makes a member run. It is refused if it would look for its peers in vain."""
        if host.vmm.platform.accelerator != _NO_GUESTS and host.network.kind != "tap":
            for membership, peer in self._active_peers(sandbox):
                raise Unsupported(
                    f"cannot run a second member of network {membership.network_name}, beside "
                    f"{peer.options.name or peer.id}: {host.network.reason}",
                    hint="for members to reach each other, run the node as root, with nftables installed "
                    "and AENV_NETWORK=auto",
                )
        self._starting[sandbox.id] = sandbox
        try:
            yield
        finally:
            del self._starting[sandbox.id]

    def check_agents(self, sandbox: Sandbox, instance: Instance) -> None:
        """A guest whose agent is too old to take an address can be a network's only running member."""
        if instance.host.vmm.platform.accelerator == _NO_GUESTS:
            return
        for membership, peer in self._active_peers(sandbox):
            for member, machine in ((sandbox, instance), (peer, self._running.get(peer.id))):
                if machine and machine.lacks_private_addresses:
                    raise AgentTooOld(f"connect sandbox {member.id} to network {membership.network_name}")

    def _active_peers(self, sandbox: Sandbox) -> Iterator[tuple[Membership, Sandbox]]:
        for membership in sandbox.options.networks:
            starting = (
                one for one in self._starting.values() if membership.network_id in one.options.network_ids
            )
            running = (one for one in self.of(membership.network_id) if one.status == "running")
            yield from ((membership, peer) for peer in (*running, *starting) if peer.id != sandbox.id)


def _names_of(member: Sandbox, membership: Membership) -> set[str]:
    own = (member.options.name, member.hostname, member.id[:12], membership.former_name, *membership.aliases)
    names = {name.lower() for name in own if name}
    return names | {f"{name}.{membership.network_name.lower()}" for name in names}
