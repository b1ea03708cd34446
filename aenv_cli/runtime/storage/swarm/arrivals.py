"""The blocks that are on their way to this node, for which a peer's request may wait."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from aenv_cli.runtime.storage.swarm.protocol import REGION_BLOCKS, Region, mask


@dataclass(eq=False)
class Arrival:
    blocks: int
    # Zero until the tracker has answered. It may have told a peer of these blocks by then.
    ticket: int = 0
    takes_extras: bool = False


class Arrivals:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._regions: defaultdict[Region, set[Arrival]] = defaultdict(set)

    @contextmanager
    def expect(self, region: Region, blocks: int) -> Iterator[Arrival]:
        with self._changed:
            self._regions[region].add(arrival := Arrival(blocks))
        try:
            yield arrival
        finally:
            with self._changed:
                self._regions[region].discard(arrival)
                if not self._regions[region]:
                    del self._regions[region]
                self._changed.notify_all()

    def note(self, arrival: Arrival, *, ticket: int = 0, cached: int = 0) -> None:
        with self._changed:
            arrival.ticket = arrival.ticket or ticket
            arrival.blocks &= ~cached
            self._changed.notify_all()

    def unexpected(self, region: Region, arrival: Arrival) -> int:
        """Return the region's other blocks to one arrival at a time, so that no extra block comes twice."""
        with self._changed:
            blocks = mask(range(REGION_BLOCKS))
            for other in self._regions[region]:
                if other.takes_extras and other is not arrival:
                    return 0
                blocks &= ~other.blocks
            arrival.takes_extras = True
            return blocks

    def wait(self, region: Region, blocks: int, ticket: int, seconds: float) -> int:
        """Wait for those of the blocks that are expected with a lower ticket. Return those that still are."""

        def pending() -> int:
            expected = 0
            for arrival in self._regions.get(region, ()):
                expected |= arrival.blocks if arrival.ticket < ticket else 0
            return expected & blocks

        with self._changed:
            self._changed.wait_for(lambda: not pending(), seconds)
            return pending()
