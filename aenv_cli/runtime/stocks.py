"""Small stocks of things that are slow to make, each kept only while it is in demand."""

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


class _Stock(Generic[T]):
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


class Stocks(Generic[T]):
    def __init__(self, keep_seconds: float) -> None:
        self._keep_seconds = keep_seconds
        # The kind that was wanted longest ago comes first.
        self._stocks: dict[Hashable, _Stock[T]] = {}
        self._keepers: set[asyncio.Task[object]] = set()

    def take(self, kind: Hashable) -> T | None:
        stock = self._stocks.get(kind)
        return stock.ready.popleft() if stock and stock.ready else None

    def fill(self, kind: Hashable, count: int, make: Callable[[], Awaitable[T]]) -> None:
        """Have `count` of a kind made in the background, and kept until nobody has asked for a while."""
        stock = self._stocks.pop(kind, None)
        if not stock or not stock.is_open:
            stock = _Stock(count, make, self._keep_seconds)
            self._keepers.add(stock.keeper)
            stock.keeper.add_done_callback(self._keepers.discard)
        self._stocks[kind] = stock
        stock.wanted.set()
        if len(self._stocks) > KIND_LIMIT:
            self._stocks.pop(next(iter(self._stocks))).close()

    async def clear(self) -> None:
        while self._stocks:
            self._stocks.popitem()[1].close()
        if self._keepers:
            await asyncio.wait(self._keepers.copy())
