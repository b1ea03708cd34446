"""Telling the parts that asked for it of a change, without knowing who they are."""

import logging
from collections.abc import Callable
from typing import Generic, ParamSpec

from aenv_cli.callers import current_project, unscoped

P = ParamSpec("P")

log = logging.getLogger(__name__)


class Observers(Generic[P]):
    def __init__(self) -> None:
        self._observers: list[Callable[P, object]] = []

    def add(self, observer: Callable[P, object]) -> None:
        self._observers.append(observer)

    def remove(self, observer: Callable[P, object]) -> None:
        self._observers.remove(observer)

    def notify(self, *args: P.args, **kwargs: P.kwargs) -> None:
        if current_project():  # Observers do the node's own work, and so do the timers that they set.
            with unscoped():
                self.notify(*args, **kwargs)
            return
        for observer in self._observers:
            try:
                observer(*args, **kwargs)
            except Exception:  # The change has happened, and its caller must not think otherwise.
                log.exception("%s failed on a change", observer)
