"""Sorted, disjoint mappings from ranges of a disk to positions in layers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]

# The position of a range that reads as zeros and hides what lies below it.
ZEROED = -1
_END = 1 << 62


def ints(values: ArrayLike) -> Ints:
    return np.ascontiguousarray(values, dtype=np.int64)


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """Number `counts[i]` items for each `i`: return every item's `i` and its rank within that `i`."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


@dataclass(frozen=True)
class Index:
    starts: Ints
    ends: Ints
    positions: Ints
    # Which layer of a chain holds each range.
    tags: Ints

    @classmethod
    def of(cls, starts: ArrayLike = (), ends: ArrayLike = (), positions: ArrayLike = ()) -> "Index":
        first = ints(starts)
        return cls(first, ints(ends), ints(positions), np.zeros(len(first), np.int64))

    @classmethod
    def union(cls, parts: Sequence["Index"]) -> "Index":
        """Sort the mappings of `parts`, which must not overlap, into one index."""
        columns = zip(*(part._columns for part in (cls.of(), *parts)), strict=True)
        joined = cls(*map(np.concatenate, columns))
        return joined._take(np.argsort(joined.starts, kind="stable"))

    @classmethod
    def stack(cls, lowest_first: Sequence["Index"]) -> "Index":
        """Merge indexes so that the upper ones win. Halving keeps a deep chain at n log n."""
        if len(lowest_first) <= 1:
            return lowest_first[0] if lowest_first else cls.of()
        middle = len(lowest_first) // 2
        lower, upper = cls.stack(lowest_first[:middle]), cls.stack(lowest_first[middle:])
        visible = lower.within(np.append(0, upper.ends), np.append(upper.starts, _END))
        return cls.union([visible, upper])

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> Ints:
        return self.ends - self.starts

    @property
    def is_disjoint(self) -> bool:
        return bool(np.all(self.ends[:-1] <= self.starts[1:]))

    def equals(self, other: "Index") -> bool:
        return all(map(np.array_equal, self._columns, other._columns))

    def tagged(self, tag: int) -> "Index":
        return Index(self.starts, self.ends, self.positions, np.full(len(self), tag, np.int64))

    def without_zeros(self) -> "Index":
        return self._take(np.flatnonzero(self.positions != ZEROED))

    def within(self, starts: Ints, ends: Ints) -> "Index":
        """Cut the mappings down to the given ranges."""
        first = np.searchsorted(self.ends, starts, "right")
        last = np.searchsorted(self.starts, ends, "left")
        ranges, rank = spread(np.where(ends > starts, last - first, 0))
        hit = self._take(first[ranges] + rank)
        return hit._narrowed(np.maximum(hit.starts, starts[ranges]), np.minimum(hit.ends, ends[ranges]))

    def split(self, limit: int) -> "Index":
        """Cut every mapping into pieces of at most `limit` bytes."""
        rows, rank = spread((self.lengths + limit - 1) // limit)
        whole = self._take(rows)
        starts = whole.starts + rank * limit
        return whole._narrowed(starts, np.minimum(whole.ends, starts + limit))

    def coalesced(self) -> "Index":
        """Join the mappings that continue each other."""
        if len(self) < 2:
            return self
        following = np.where(self.positions == ZEROED, ZEROED, self.positions + self.lengths)
        continues = (
            (self.starts[1:] == self.ends[:-1])
            & (self.positions[1:] == following[:-1])
            & (self.tags[1:] == self.tags[:-1])
        )
        first, last = np.append(True, ~continues), np.append(~continues, True)
        return Index(self.starts[first], self.ends[last], self.positions[first], self.tags[first])

    @property
    def _columns(self) -> tuple[Ints, Ints, Ints, Ints]:
        return self.starts, self.ends, self.positions, self.tags

    def _take(self, rows: Ints) -> "Index":
        return Index(*(column[rows] for column in self._columns))

    def _narrowed(self, starts: Ints, ends: Ints) -> "Index":
        positions = np.where(self.positions == ZEROED, ZEROED, self.positions + (starts - self.starts))
        return Index(starts, ends, positions, self.tags)


def merge_ranges(ranges: Iterable[tuple[int, int]], gap: int = 0) -> list[tuple[int, int]]:
    """Sort (offset, length) pairs, and join those that overlap or lie at most `gap` apart."""
    merged: list[tuple[int, int]] = []
    for offset, length in sorted(ranges):
        if merged and offset <= sum(merged[-1]) + gap:
            start, known = merged[-1]
            merged[-1] = start, max(known, offset + length - start)
        else:
            merged.append((offset, length))
    return merged
