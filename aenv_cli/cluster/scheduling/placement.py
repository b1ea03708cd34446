"""Choosing a node. Each gateway asks a few nodes for their load as it is now, so no figure goes stale."""

import asyncio
import hashlib
import heapq
import random
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.cluster.membership.members import Members
from aenv_cli.cluster.schema import Member
from aenv_cli.errors import AenvError, Busy, Incompatible
from aenv_cli.registry.manifest import Platform, Record
from aenv_cli.runtime.vmm import check_restorable

T = TypeVar("T")

CHOICES = 3
# One more choice is among a few nodes that the template's ID picks, where it is likely to be cached.
HOMES = 4
# The costs are shares of a full node.
_SANDBOXES_PER_CPU = 4
_BUSY_CPU_COST, _UNCACHED_COST, _BOOT_COST = 0.25, 0.1, 0.5


class Load(Record):
    # Those that run or are starting.
    sandboxes: int
    # How many more it takes.
    room: int
    cpus: int
    cpu_share: float
    memory_share: float
    has_snapshot: bool


@dataclass(frozen=True)
class Need:
    snapshot_id: str = ""
    # What saved the memory. A template can be booted anew on another platform; a running program cannot.
    platform: Platform | None = None
    can_boot: bool = False
    # A paused sandbox takes no memory.
    needs_room: bool = True
    avoid: str = ""
    only: str = ""
    architecture: Architecture = HOST
    # Whether the request leaves the architecture to its node, whose default must then be this one.
    by_default: bool = False
    # How many sandboxes must be on one node, as the members of a network must.
    size: int = 1


def can_restore(need: Need, member: Member) -> bool:
    if not (here := member.platform_for(need.architecture)):
        return False
    try:
        check_restorable("", need.platform or here, here)
    except Incompatible:
        return False
    return True


def favourites(key: str, members: Iterable[Member], count: int = 1) -> list[Member]:
    """Pick the same members on every node, and mostly the same as members come and go."""
    return heapq.nlargest(
        count, members, key=lambda one: hashlib.blake2s(f"{key} {one.id}".encode(), digest_size=8).digest()
    )


def _no_room() -> Busy:
    return Busy("no node of the cluster has room", hint="try again later, or add a node")


class Placement:
    def __init__(self, members: Members, ask: Callable[[Member, str], Awaitable[Load]]) -> None:
        self._members = members
        self._ask = ask
        # What this node has sent to each, and is not in its load yet.
        self._on_the_way: Counter[str] = Counter()

    @contextmanager
    def sending(self, member: Member) -> Iterator[None]:
        """Enter this straight after a choice, so that a burst's next choices count it."""
        self._on_the_way[member.id] += 1
        try:
            yield
        finally:
            self._on_the_way -= Counter([member.id])

    async def choose(self, need: Need) -> Member:
        return (await self.spread(need, 1))[0]

    async def spread(self, need: Need, count: int) -> list[Member]:
        """Return a node for each of `count` sandboxes, or for as many as there is room for."""
        for is_fresh in (False, True):
            waiting = self._candidates(need)
            loads: list[tuple[Member, Load]] = []
            width = CHOICES + count
            while waiting and (
                not loads or (need.needs_room and sum(one.room // need.size for _, one in loads) < count)
            ):
                loads += await self._loads(waiting[:width], need)
                waiting, width = waiting[width:], 2 * width
            if chosen := self._assign(loads, need, count):
                return chosen
            if not is_fresh:
                await self._members.refresh()
        if self._candidates(need):
            raise _no_room()
        raise Busy(
            f"no node that takes sandboxes can run this one, which is for {need.architecture.platform}",
            hint="`aenv node ls` shows which are cordoned or down, and each one's VMM and CPU",
        )

    async def share_out(
        self, need: Need, new: Sequence[T], start: Callable[[Member, list[T]], Awaitable[list[T | AenvError]]]
    ) -> list[T | AenvError]:
        """Spread a fork's results, and `start` each node's share. Those that find no room fail."""
        members = await self.spread(need, len(new))
        shares: defaultdict[Member, list[T]] = defaultdict(list)
        with ExitStack() as sending:
            for member, one in zip(members, new, strict=False):
                shares[member].append(one)
                sending.enter_context(self.sending(member))
            started = await asyncio.gather(*(start(*share) for share in shares.items()))
        return [result for share in started for result in share] + [_no_room()] * (len(new) - len(members))

    def _candidates(self, need: Need) -> list[Member]:
        members = [one for one in self._members.alive if not one.cordoned and one.id != need.avoid]
        members = [one for one in members if need.only in ("", one.id)]
        members = [
            one
            for one in members
            if (one.platform_for(need.architecture) if need.can_boot else can_restore(need, one))
        ]
        # Emulation is many times slower, so it is for what no node of that architecture could run.
        native = [one for one in members if one.platform.architecture == need.architecture]
        members = native if native or need.by_default else members
        random.shuffle(members)
        if need.snapshot_id and len(members) > CHOICES + 1:
            home = random.choice(favourites(need.snapshot_id, members, HOMES))
            members.sort(key=lambda one: one is not home)
        return members

    async def _loads(self, members: list[Member], need: Need) -> list[tuple[Member, Load]]:
        async def ask(member: Member) -> Load | None:
            try:
                return await self._ask(member, need.snapshot_id)
            except AenvError:
                return None

        loads = await asyncio.gather(*map(ask, members))
        return [(member, load) for member, load in zip(members, loads, strict=True) if load]

    def _assign(self, loads: list[tuple[Member, Load]], need: Need, count: int) -> list[Member]:
        given: Counter[str] = Counter()

        def cost(choice: tuple[Member, Load]) -> float:
            member, load = choice
            sandboxes = load.sandboxes + self._on_the_way[member.id] + (given[member.id] + 1) * need.size
            return (
                sandboxes / (_SANDBOXES_PER_CPU * load.cpus)
                + load.memory_share
                + _BUSY_CPU_COST * load.cpu_share
                + (0 if load.has_snapshot or given[member.id] else _UNCACHED_COST)
                + (0 if can_restore(need, member) else _BOOT_COST)
            )

        chosen: list[Member] = []
        while len(chosen) < count:
            roomy = [
                pair for pair in loads if not need.needs_room or pair[1].room // need.size > given[pair[0].id]
            ]
            if not roomy:
                break
            chosen.append(min(roomy, key=cost)[0])
            given[chosen[-1].id] += 1
        return chosen
