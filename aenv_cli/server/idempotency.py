"""Requests that carry a key, so that a client may repeat them without making a second sandbox."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from aenv_cli.runtime.projects import current_project

T = TypeVar("T")

REMEMBER_SECONDS = 600


class Idempotent(Generic[T]):
    def __init__(self) -> None:
        self._results: dict[str, asyncio.Task[T]] = {}

    async def once(self, key: str, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run `start`, unless it ran under this key a short while ago and did not fail."""
        if not key:
            return await start()
        key = f"{current_project()} {key}"
        if key not in self._results:
            self._results[key] = asyncio.create_task(start())
            self._results[key].add_done_callback(lambda task: self._forget_later(key, task))
        return await asyncio.shield(self._results[key])

    def _forget_later(self, key: str, task: "asyncio.Task[T]") -> None:
        failed = task.cancelled() or task.exception()
        task.get_loop().call_later(0 if failed else REMEMBER_SECONDS, self._results.pop, key)
