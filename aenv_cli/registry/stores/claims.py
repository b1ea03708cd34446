"""Lets pushes and collections share a store with no lock and no waiting.

Each side first writes a claim on the blobs that it wants, and only then reads the other side's claims.
So of a push and a collection that want the same blob, at least one sees the other and leaves it alone.
"""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Literal

from aenv_cli.errors import AenvError, LimitExceeded
from aenv_cli.registry.objects import ObjectStore
from aenv_cli.registry.stores import layout
from aenv_cli.registry.transfer import Transfer

Side = Literal["push", "gc"]

# What a killed process left is removed at this age.
ABANDONED_SECONDS = 24 * 3600
# A live process gives up well before that, which leaves room for clocks that differ.
WORK_SECONDS = ABANDONED_SECONDS // 2
_DIGESTS_PER_CLAIM = 100_000


class Claims:
    """The claims of one push or one collection. Threads may share it."""

    def __init__(self, store: ObjectStore, side: Side) -> None:
        self._store = store
        self._side = side
        self._began = time.time()
        self._keys: list[str] = []
        # A claim never changes, so each is read once.
        self._seen: dict[str, tuple[str, ...]] = {}

    def take(self, digests: Collection[str]) -> set[str]:
        """Claim blobs, and return those of them that the other side has not claimed."""
        wanted = sorted(digests)
        for start in range(0, len(wanted), _DIGESTS_PER_CLAIM):
            key = f"{layout.CLAIMS}{self._side}-{os.urandom(16).hex()}.json"
            layout.write(
                self._store, key, layout.Claim(digests=tuple(wanted[start : start + _DIGESTS_PER_CLAIM]))
            )
            self._keys.append(key)
        return set(wanted) - self.of_rivals() if wanted else set()

    def of_rivals(self) -> set[str]:
        claimed: set[str] = set()
        for entry in self._store.entries(f"{layout.CLAIMS}{'gc' if self._side == 'push' else 'push'}-"):
            if entry.key not in self._seen:
                claim = layout.read(self._store, entry.key, layout.Claim)
                self._seen[entry.key] = claim.digests if claim else ()
            claimed.update(self._seen[entry.key])
        return claimed

    def check(self) -> None:
        """Call this before each step that relies on the claims."""
        if time.time() - self._began > WORK_SECONDS:
            message = (
                f"the {self._side} in {self._store.location} passed the limit of {WORK_SECONDS // 3600} hours"
            )
            raise LimitExceeded(message, hint="run it again: it goes on from where it was")

    def release(self) -> None:
        # One that stays behind costs only space, until it is old.
        with suppress(AenvError):
            Transfer().map(self._store.delete, self._keys)
