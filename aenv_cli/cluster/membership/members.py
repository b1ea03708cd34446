"""What a node knows of the others."""

from dataclasses import dataclass

from aenv_cli.cluster import schema
from aenv_cli.cluster.etcd import Etcd, Item, Json
from aenv_cli.cluster.membership.watchdog import clock
from aenv_cli.cluster.schema import ALIVE, NODES, NODES_CHANGED, Member
from aenv_cli.errors import AenvError, InvalidInput, NotFound
from aenv_cli.observers import Observers


@dataclass
class MemberState:
    member: Member
    # That of the member's record, which every join writes anew.
    revision: int
    is_alive: bool = True
    # Since when every look has found it absent.
    absent_since: float | None = None

    @property
    def is_dead(self) -> bool:
        """Whether its permit has certainly ended, with a margin."""
        return self.absent_since is not None and clock() - self.absent_since > self.member.lease_seconds


class Members:
    def __init__(self, etcd: Etcd) -> None:
        self._etcd = etcd
        self.states: dict[str, MemberState] = {}
        self._glance = (0, 0)
        # Told of a node that has lost its lease, so that nothing goes on waiting for its answer.
        self.on_absent = Observers[[str]]()
        self.on_change = Observers[[]]()

    @property
    def alive(self) -> list[Member]:
        return [state.member for state in self.states.values() if state.is_alive]

    async def refresh(self) -> None:
        etcd = self._etcd
        try:
            # Every change but a lease's end writes the first, and that end lowers the second.
            glance = await etcd.glance(NODES_CHANGED, ALIVE)
            if glance != self._glance:
                self._update(*await etcd.read_all(etcd.under(NODES), etcd.under(ALIVE)))
                self._glance = glance
        except AenvError:
            # The others may not have reached etcd either. Each gets its whole time to join again.
            for state in self.states.values():
                state.absent_since = None
            raise
        for state in self.states.values():
            state.absent_since = None if state.is_alive else state.absent_since or clock()

    def _update(self, records: list[Item], leases: list[Item]) -> None:
        alive = {item.key.removeprefix(ALIVE) for item in leases}
        states = {}
        for item in records:
            node = item.key.removeprefix(NODES)
            state = self.states.get(node)
            if state is None or state.revision < item.revision:
                state = MemberState(schema.parse(Member, item), item.revision)
            states[node] = state
            if state.revision > item.revision:  # A later look has overtaken this one.
                continue
            if state.is_alive and node not in alive:
                self.on_absent.notify(node)
            state.is_alive = node in alive
        self.states = states
        self.on_change.notify()

    async def living(self, node: str) -> Member | None:
        if not ((state := self.states.get(node)) and state.is_alive):
            await self.refresh()
        return state.member if (state := self.states.get(node)) and state.is_alive else None

    async def find(self, reference: str) -> MemberState:
        """Find a node by its ID, a unique prefix of that, or its host's name."""
        await self.refresh()
        states = [
            state
            for node, state in self.states.items()
            if reference and (node.startswith(reference) or state.member.hostname == reference)
        ]
        if len(states) > 1:
            raise InvalidInput(f"{reference!r} stands for more than one node", hint="give the ID")
        if not states:
            raise NotFound(f"no node {reference!r}", hint="`aenv node ls` lists them")
        return states[0]

    def is_still_absent(self, node: str, revision: int) -> list[Json]:
        """Conditions for a write: the node has not joined since its record had that revision."""
        return [self._etcd.is_at(ALIVE + node, 0), self._etcd.is_at(NODES + node, revision)]
