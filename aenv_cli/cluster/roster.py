"""What a node knows of the others."""

from collections.abc import Callable
from dataclasses import dataclass

from aenv_cli.cluster import layout
from aenv_cli.cluster.etcd import Etcd, Item, Json
from aenv_cli.cluster.layout import ALIVE, NODES, NODES_CHANGED, Member
from aenv_cli.cluster.watchdog import clock
from aenv_cli.errors import AenvError, InvalidInput, NotFound


@dataclass
class Seat:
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


class Roster:
    def __init__(self, etcd: Etcd) -> None:
        self._etcd = etcd
        self.seats: dict[str, Seat] = {}
        self._glance = (0, 0)
        # Told of a node that has lost its lease, so that nothing goes on waiting for its answer.
        self.on_absent: list[Callable[[str], None]] = []

    @property
    def alive(self) -> list[Member]:
        return [seat.member for seat in self.seats.values() if seat.is_alive]

    async def refresh(self) -> None:
        etcd = self._etcd
        try:
            # Every change but a lease's end writes the first, and that end lowers the second.
            glance = await etcd.glance(NODES_CHANGED, ALIVE)
            if glance != self._glance:
                self._seat(*await etcd.read_all(etcd.under(NODES), etcd.under(ALIVE)))
                self._glance = glance
        except AenvError:
            # The others may not have reached etcd either. Each gets its whole time to join again.
            for seat in self.seats.values():
                seat.absent_since = None
            raise
        for seat in self.seats.values():
            seat.absent_since = None if seat.is_alive else seat.absent_since or clock()

    def _seat(self, records: list[Item], leases: list[Item]) -> None:
        alive = {item.key.removeprefix(ALIVE) for item in leases}
        seats = {}
        for item in records:
            node = item.key.removeprefix(NODES)
            seat = self.seats.get(node)
            if seat is None or seat.revision < item.revision:
                seat = Seat(layout.parse(Member, item), item.revision)
            seats[node] = seat
            if seat.revision > item.revision:  # A later look has overtaken this one.
                continue
            if seat.is_alive and node not in alive:
                for listener in self.on_absent:
                    listener(node)
            seat.is_alive = node in alive
        self.seats = seats

    async def living(self, node: str) -> Member | None:
        if not ((seat := self.seats.get(node)) and seat.is_alive):
            await self.refresh()
        return seat.member if (seat := self.seats.get(node)) and seat.is_alive else None

    async def find(self, reference: str) -> Seat:
        """Find a node by its ID, a unique prefix of that, or its host's name."""
        await self.refresh()
        seats = [
            seat
            for node, seat in self.seats.items()
            if reference and (node.startswith(reference) or seat.member.hostname == reference)
        ]
        if len(seats) > 1:
            raise InvalidInput(f"{reference!r} stands for more than one node", hint="give the ID")
        if not seats:
            raise NotFound(f"no node {reference!r}", hint="`aenv node ls` lists them")
        return seats[0]

    def is_still_absent(self, node: str, revision: int) -> list[Json]:
        """Conditions for a write: the node has not joined since its record had that revision."""
        return [self._etcd.is_at(ALIVE + node, 0), self._etcd.is_at(NODES + node, revision)]
