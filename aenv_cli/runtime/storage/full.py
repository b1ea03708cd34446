"""Holding writes back while the host's disk is full: a guest gives up the data of one that fails."""

import logging
import time

from aenv_cli.errors import NoSpace

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 60
_POLL_SECONDS = 0.2
# After this long without a failure, the next one begins a new wait.
_CALM_SECONDS = 10


class FullDisk:
    def __init__(self) -> None:
        self._since = self._last = float("-inf")

    def wait(self, error: NoSpace) -> None:
        """Return when the write is worth repeating, or raise its error."""
        if not isinstance(error.__cause__, OSError):  # It met a limit of ours, which no wait lifts.
            raise error
        now = time.monotonic()
        if now - self._last > _CALM_SECONDS:
            self._since = now
            log.warning("waiting up to %d s for room: %s", PATIENCE_SECONDS, error)
        self._last = now
        if now - self._since > PATIENCE_SECONDS:
            raise error
        time.sleep(_POLL_SECONDS)
