"""Keeping a sandbox's record of egress within its limit."""

import sqlite3
from collections import Counter
from collections.abc import Sequence

from aenv_cli.runtime.network.journal import OVER_LIMIT, Entry, gap

# For each kind with each outcome, so that a flood of refusals hides no connection that was made.
EGRESS_LIMIT = 1000

_VISIT = "(sandbox, kind, outcome, name, address, port, protocol, detail) = (?, ?, ?, ?, ?, ?, ?, ?)"
_ADD = """
INSERT INTO egress VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
SET first = min(first, excluded.first), last = max(last, excluded.last), times = times + excluded.times
"""
_COUNT = "SELECT kind, outcome, count(*) FROM egress WHERE sandbox = ? GROUP BY kind, outcome"


def add(db: sqlite3.Connection, sandbox_id: str, entries: Sequence[Entry]) -> None:
    """The oldest entries stay, so a guest cannot push out what it has done."""
    sizes = Counter({(kind, outcome): size for kind, outcome, size in db.execute(_COUNT, (sandbox_id,))})
    for visit, *facts in entries:
        if not db.execute(f"SELECT 1 FROM egress WHERE {_VISIT}", (sandbox_id, *visit)).fetchone():
            sizes[visit.kind, visit.outcome] += 1
            visit = visit if sizes[visit.kind, visit.outcome] <= EGRESS_LIMIT else OVER_LIMIT
        db.execute(_ADD, (sandbox_id, *visit, *facts))


def unwritten(entries: Sequence[Entry]) -> Entry:
    first, last = min(one.first for one in entries), max(one.last for one in entries)
    return Entry(gap("the record could not be written"), first, last, sum(one.times for one in entries))
