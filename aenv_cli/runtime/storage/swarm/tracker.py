"""Who has which blocks, for the regions that this node tracks.

It lives in memory and may be wrong: the worst result is a request to the store.
"""

import random
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from aenv_cli.runtime.storage.swarm.protocol import Announce, Locate, Region, Reply

MAX_CLAIMS = 1 << 17
# Of each region. Older claims are folded into one for each node.
_RECENT_CLAIMS = 128


@dataclass(slots=True)
class _Claim:
    node: str
    # Those that it has, or is fetching.
    blocks: int
    ticket: int = 0


def _by_node(claims: Iterable[_Claim]) -> dict[str, int]:
    held: defaultdict[str, int] = defaultdict(int)
    for claim in claims:
        held[claim.node] |= claim.blocks
    return held


class Tracker:
    """The first node to ask for a block fetches it, and each later one is sent to any of those before it.

    A crowd thus forms a tree, in which no node serves more than a few others.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._regions: OrderedDict[Region, list[_Claim]] = OrderedDict()
        self._count = 0
        self._tickets = 0
        self._members: set[str] = set()
        self._departed: set[str] = set()

    def note_members(self, members: Iterable[str]) -> None:
        """A node that has left is named to nobody. One that is unknown may have just joined."""
        with self._lock:
            former, self._members = self._members, set(members)
            self._departed = (self._departed | former) - self._members

    def answer(self, request: Locate | Announce) -> Reply:
        return self._locate(request) if isinstance(request, Locate) else self._announce(request)

    def _locate(self, request: Locate) -> Reply:
        with self._lock:
            if not (ticket := request.ticket):
                self._tickets = ticket = self._tickets + 1
                self._add(request.region, _Claim(request.node, request.blocks, ticket))
            claims = self._regions.get(request.region, [])
            for claim in claims:
                if claim.node == request.lacking:
                    claim.blocks &= ~request.blocks
            held = _by_node(claim for claim in claims if claim.ticket < ticket)
        unwanted = {request.node, *request.avoid}
        nodes = [node for node in held if node not in unwanted and node not in self._departed]
        # Few requests first, and then an even load.
        nodes.sort(key=lambda node: (-(held[node] & request.blocks).bit_count(), random.random()))
        sources, wanted = {}, request.blocks
        for node in nodes:
            if share := held[node] & wanted:
                sources[node], wanted = share, wanted & ~share
        return Reply(ticket=ticket, sources=sources)

    def _announce(self, request: Announce) -> Reply:
        for region, blocks in request.held:
            with self._lock:
                self._add(region, _Claim(request.node, blocks))
        return Reply()

    def _add(self, region: Region, claim: _Claim) -> None:
        claims = self._regions.setdefault(region, [])
        self._regions.move_to_end(region)
        self._count -= len(claims)
        claims.append(claim)
        if len(claims) % _RECENT_CLAIMS == 0:
            older = _by_node(claims[:-_RECENT_CLAIMS])
            claims[:-_RECENT_CLAIMS] = [_Claim(node, blocks) for node, blocks in older.items() if blocks]
        self._count += len(claims)
        while self._count > MAX_CLAIMS:
            self._count -= len(self._regions.popitem(last=False)[1])
