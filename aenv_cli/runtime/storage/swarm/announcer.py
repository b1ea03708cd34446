"""Tells a tracker that is new to a region, or was out of reach, what this node's cache has of it."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import compress

from aenv_cli.runtime.storage.cache import DiskCache
from aenv_cli.runtime.storage.swarm.links import Links, PeerFailed
from aenv_cli.runtime.storage.swarm.protocol import REGION_BLOCKS, Announce, Region, Roster
from aenv_cli.runtime.storage.swarm.ring import Ring

log = logging.getLogger(__name__)

_REGIONS_PER_REQUEST = 4096
_PARALLEL_PROBES = 16


class Announcer:
    def __init__(self, links: Links, cache: DiskCache, send: Callable[[str, Announce], object]) -> None:
        self._links = links
        self._cache = cache
        self._send = send
        # As of this roster, each tracker knows what the cache has, except those in `_owed`.
        self._announced = Roster()
        self._owed: set[str] = set()
        self._was_alone = True
        self._due = threading.Event()
        threading.Thread(target=self._run, name="announce", daemon=True).start()

    def wake(self) -> None:
        """Call this after each change of the roster, and now and then."""
        if self._links.roster.peers:
            self._due.set()
        else:
            self._was_alone = True  # Then no tracker learns of its fetches, not even its own.

    def _run(self) -> None:
        while self._due.wait():
            self._due.clear()
            try:
                self._probe()
                self._announce()
            except Exception:
                log.exception("cannot announce the cache's blocks")

    def _probe(self) -> None:
        if nodes := self._links.due_for_probe():
            with ThreadPoolExecutor(_PARALLEL_PROBES, "probe") as pool:
                self._owed.update(compress(nodes, pool.map(self._links.probe, nodes)))

    def _announce(self) -> None:
        roster, former = self._links.roster, self._announced
        if self._was_alone:
            self._was_alone = False
            self._owed.update((roster.node, *roster.peers))
        self._owed.update(node for node, peer in roster.peers.items() if peer != former.peers.get(node))
        self._owed &= {roster.node, *roster.peers}
        owed = self._owed.difference(self._links.resting())
        if not owed and roster == former:
            return
        news: defaultdict[str, dict[Region, int]] = defaultdict(dict)
        ring, former_ring = Ring(roster), Ring(former)
        for key, first_block, blocks in self._cache.held():
            region = Region(key, first_block // REGION_BLOCKS)
            if (node := ring.tracker(region)) in owed or node != former_ring.tracker(region):
                news[node][region] = news[node].get(region, 0) | blocks << first_block - region.first_block
        self._announced, self._owed = roster, self._owed - owed
        for node, regions in news.items():
            held = list(regions.items())
            try:
                for start in range(0, len(held), _REGIONS_PER_REQUEST):
                    self._send(node, Announce(node=roster.node, held=held[start:][:_REGIONS_PER_REQUEST]))
            except PeerFailed:
                self._owed.add(node)
