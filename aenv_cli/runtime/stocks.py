"""Small stocks of things that are slow to make, each kept only while it is in demand."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

from aenv_cli.runtime.tasks import in_background, to_the_end

KIND_LIMIT = 8
# Lets the caller that was just served have its answer before the refill takes the event loop.
_REFILL_DELAY = 0.02


class Item(Protocol):
    async def destroy(self) -> None: ...


T = TypeVar("T", bound=Item)


@dataclass
class _Stock(Generic[T]):
    ready: deque[T] = field(default_factory=deque)
    wanted: asyncio.Event = field(default_factory=asyncio.Event)


class Stocks(Generic[T]):
    def __init__(self, keep_seconds: float) -> None:
        self._keep_seconds = keep_seconds
        self._stocks: dict[Hashable, _Stock[T]] = {}
        self._keepers: dict[asyncio.Task[object], _Stock[T]] = {}

    def take(self, kind: Hashable) -> T | None:
        stock = self._stocks.get(kind)
        return stock.ready.popleft() if stock and stock.ready else None

    def fill(self, kind: Hashable, count: int, make: Callable[[], Awaitable[T]]) -> None:
        """Have `count` of a kind made in the background, and kept until nobody has asked for a while."""
        if kind not in self._stocks and len(self._stocks) < KIND_LIMIT:
            self._stocks[kind] = stock = _Stock[T]()
            keeper = in_background(self._keep(kind, stock, count, make), "start a machine ahead of need")
            self._keepers[keeper] = stock
            keeper.add_done_callback(self._keepers.pop)
        if kind in self._stocks:
            self._stocks[kind].wanted.set()

    async def _keep(
        self, kind: Hashable, stock: _Stock[T], count: int, make: Callable[[], Awaitable[T]]
    ) -> None:
        async def add_one() -> None:
            stock.ready.append(await make())

        try:
            with suppress(TimeoutError):
                while True:
                    async with asyncio.timeout(self._keep_seconds):
                        await stock.wanted.wait()
                    stock.wanted.clear()
                    await asyncio.sleep(_REFILL_DELAY)
                    while len(stock.ready) < count:
                        await to_the_end(add_one())
        finally:
            if self._stocks.get(kind) is stock:
                del self._stocks[kind]
            while stock.ready:
                await stock.ready.pop().destroy()

    async def clear(self) -> None:
        # One that is no longer listed is emptying its stock, and must not be interrupted.
        listed, self._stocks = {id(stock) for stock in self._stocks.values()}, {}
        for keeper, stock in self._keepers.items():
            if id(stock) in listed:
                keeper.cancel()
        if self._keepers:
            await asyncio.wait(list(self._keepers))
