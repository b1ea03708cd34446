"""Limits what a node does for its peers, so that its own guests keep their share."""

import threading
import time

# Whoever would wait longer for a turn is told to ask elsewhere.
QUEUE_SECONDS = 0.2
# So much of the time that went unused may be made up for.
_BURST_SECONDS = 0.1


class Pace:
    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._lock = threading.Lock()
        self._free_at = -float("inf")

    def reserve(self, amount: int) -> float | None:
        """Return how long to wait before doing that much, or None if the queue is full."""
        with self._lock:
            now = time.monotonic()
            turn = max(self._free_at, now - _BURST_SECONDS)
            if turn - now > QUEUE_SECONDS:
                return None
            self._free_at = turn + amount / self._per_second
            return max(0, turn - now)
