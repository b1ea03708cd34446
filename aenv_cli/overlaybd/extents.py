"""The index of a layer that is still being written."""

from array import array
from bisect import bisect_left, bisect_right

from aenv_cli.overlaybd.index import ZEROED, Index

# The position of a range that the layer leaves to those below it.
UNMAPPED = -2
# An insertion moves the extents of its zone only, so its cost does not grow with the layer.
_ZONE_BITS = 24

Extent = tuple[int, int, int]


def _advance(position: int, distance: int) -> int:
    return position if position == ZEROED else position + distance


class ExtentMap:
    def __init__(self) -> None:
        self._zones: dict[int, tuple[array[int], array[int], array[int]]] = {}
        self.count = 0

    def find(self, at: int, end: int) -> list[Extent]:
        """Cover a range with (start, end, position), where a position may be ZEROED or UNMAPPED."""
        found = []
        covered = at
        for number in range(at >> _ZONE_BITS, (end - 1 >> _ZONE_BITS) + 1):
            if zone := self._zones.get(number):
                starts, ends, positions = zone
                for row in range(bisect_right(ends, at), bisect_left(starts, end)):
                    start = starts[row]
                    if start > covered:
                        found.append((covered, start, UNMAPPED))
                        covered = start
                    stop = min(ends[row], end)
                    found.append((covered, stop, _advance(positions[row], covered - start)))
                    covered = stop
        if covered < end:
            found.append((covered, end, UNMAPPED))
        return found

    def assign(self, start: int, end: int, position: int) -> None:
        while start < end:
            number = start >> _ZONE_BITS
            stop = min(end, number + 1 << _ZONE_BITS)
            self._assign_in_zone(number, start, stop, position)
            start, position = stop, _advance(position, stop - start)

    def index(self) -> Index:
        columns = array("q"), array("q"), array("q")
        for number in sorted(self._zones):
            for column, part in zip(columns, self._zones[number], strict=True):
                column.extend(part)
        return Index.of(*columns)

    def _assign_in_zone(self, number: int, start: int, end: int, position: int) -> None:
        if number not in self._zones:
            self._zones[number] = array("q"), array("q"), array("q")
        starts, ends, positions = zone = self._zones[number]
        # The rows that overlap the range or touch it are replaced by up to three.
        first, last = bisect_left(ends, start), bisect_right(starts, end)
        before: list[Extent] = []
        after: list[Extent] = []
        if first < last and ends[last - 1] > end:
            rest = _advance(positions[last - 1], end - starts[last - 1])
            if rest == _advance(position, end - start):
                end = ends[last - 1]
            else:
                after = [(end, ends[last - 1], rest)]
        if first < last and starts[first] < start:
            if _advance(positions[first], start - starts[first]) == position:
                start, position = starts[first], positions[first]
            else:
                before = [(starts[first], start, positions[first])]
        rows = [*before, (start, end, position), *after]
        for column, values in zip(zone, zip(*rows, strict=True), strict=True):
            column[first:last] = array("q", values)
        self.count += len(rows) - (last - first)
