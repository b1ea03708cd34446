"""Small pools of things that are slow to make, each kept only while it is in demand."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

from aenv_cli.runtime.tasks import in_background, step

KIND_LIMIT = 8
# Lets the caller that was just served have its answer before the refill takes the event loop.
_REFILL_DELAY = 0.02


class Item(Protocol):
    async def destroy(self) -> None: ...


T = TypeVar("T", bound=Item)


class _Pool(Generic[T]):
    def __init__(self, count: int, make: Callable[[], Awaitable[T]], keep_seconds: float) -> None:
        self.ready: deque[T] = deque()
        self.is_open = True
        self.wanted = asyncio.Event()
        self.keeper = in_background(self._keep(count, make, keep_seconds), "keep spare machines")

    async def _keep(self, count: int, make: Callable[[], Awaitable[T]], keep_seconds: float) -> None:
        try:
            with suppress(TimeoutError):
                while self.is_open:
                    async with asyncio.timeout(keep_seconds):
                        await self.wanted.wait()
                    self.wanted.clear()
                    await asyncio.sleep(_REFILL_DELAY)
                    while self.is_open and len(self.ready) < count:
                        with step("start a spare machine"):
                            self.ready.append(await make())
        finally:
            self.is_open = False
            while self.ready:
                await self.ready.pop().destroy()

    def close(self) -> None:
        self.is_open = False
        self.wanted.set()


class Pools(Generic[T]):
    def __init__(self, keep_seconds: float) -> None:
        self._keep_seconds = keep_seconds
        # The kind that was wanted longest ago comes first.
        self._pools: dict[Hashable, _Pool[T]] = {}
        self._keepers: set[asyncio.Task[object]] = set()

    def take(self, kind: Hashable) -> T | None:
        pool = self._pools.get(kind)
        return pool.ready.popleft() if pool and pool.ready else None

    def peek(self, kind: Hashable) -> T | None:
        """For an item that its use does not use up."""
        pool = self._pools.get(kind)
        return pool.ready[0] if pool and pool.ready else None

    def fill(self, kind: Hashable, count: int, make: Callable[[], Awaitable[T]]) -> None:
        """Have `count` of a kind made in the background, and kept until nobody has asked for a while."""
        pool = self._pools.pop(kind, None)
        if not pool or not pool.is_open:
            pool = _Pool(count, make, self._keep_seconds)
            self._keepers.add(pool.keeper)
            pool.keeper.add_done_callback(self._keepers.discard)
        self._pools[kind] = pool
        pool.wanted.set()
        if len(self._pools) > KIND_LIMIT:
            self._pools.pop(next(iter(self._pools))).close()

    async def clear(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()
        if self._keepers:
            await asyncio.wait(self._keepers.copy())
