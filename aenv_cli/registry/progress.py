"""How long transfers tell their caller where they are."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """One bar of a progress display. Later steps with the same `subject` replace it."""

    subject: str
    action: str
    done: int = 0
    total: int | None = None


# Called from any thread. An exception that it raises cancels the transfer and comes out of it.
Progress = Callable[[Step], None]


def no_progress(step: Step) -> None:
    """Ignore a step."""
