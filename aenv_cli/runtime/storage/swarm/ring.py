"""Which node tracks a region."""

import bisect
import hashlib
from collections.abc import Container

from aenv_cli.runtime.storage.swarm.protocol import Region, Roster

_POINTS_PER_NODE = 16


def _point(name: str) -> bytes:
    return hashlib.blake2s(name.encode(), digest_size=8).digest()


class Ring:
    """Consistent hashing: every node finds the same tracker, and a node that joins changes few of them."""

    def __init__(self, roster: Roster) -> None:
        nodes = (roster.node, *roster.peers)
        self._points = sorted(
            (_point(f"{node} {n}"), node) for node in nodes for n in range(_POINTS_PER_NODE)
        )

    def tracker(self, region: Region, but: Container[str] = ()) -> str:
        points = self._points
        start = bisect.bisect(points, (_point(f"{region.key} {region.number}"),)) - len(points)
        return next(points[n][1] for n in range(start, start + len(points)) if points[n][1] not in but)
