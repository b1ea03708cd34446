"""Which failures of a registry or a store are worth another try, and for how long."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from aenv_cli.errors import RemoteError

T = TypeVar("T")

CONNECT_SECONDS = 5
# The longest silence within a reply.
READ_SECONDS = 20
# How long a transfer of layers bears with a server that makes no progress.
TRANSFER_PATIENCE_SECONDS = 45
# The same for the small requests, which a user waits for.
REQUEST_PATIENCE_SECONDS = 2
# The longest that one request waits out a rate limit.
MAX_THROTTLE_SECONDS = 60


class Refused(RemoteError):
    """The answer stays the same until a login or a setting changes."""


class Throttled(RemoteError):
    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(message, hint="try again later; a login or a mirror often has a higher rate limit")
        self.seconds = seconds


@dataclass
class Backoff:
    """The waits between tries at one thing. Time counts from its creation."""

    patience: float
    sleep: Callable[[float], None] = time.sleep

    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._began = time.monotonic()
        self._pause = 0.1

    def wait(self, error: RemoteError) -> None:
        """Sleep until the next try is due, or raise `error` if there should be none."""
        pause, patience = self._pause, self.patience
        if isinstance(error, Throttled):
            pause, patience = max(pause, error.seconds), MAX_THROTTLE_SECONDS
        if isinstance(error, Refused) or time.monotonic() + pause - self._began > patience:
            raise error
        self.sleep(pause)
        self._pause = min(self._pause * 2, 4)


def retrying(
    attempt: Callable[[], T],
    patience: float = REQUEST_PATIENCE_SECONDS,
    sleep: Callable[[float], None] = time.sleep,
) -> T:
    backoff = Backoff(patience, sleep)
    while True:
        try:
            return attempt()
        except RemoteError as error:
            backoff.wait(error)


def one_line(text: object, limit: int = 300) -> str:
    """Make a server's or a library's words safe to put in an error message."""
    return " ".join("".join(char if char.isprintable() else " " for char in str(text)[:limit]).split())
