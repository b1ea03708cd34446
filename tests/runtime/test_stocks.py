import asyncio

from aenv_cli.runtime.stocks import KIND_LIMIT, Stocks


class Thing:
    def __init__(self, alive):
        self._alive = alive
        alive.add(self)

    async def destroy(self):
        self._alive.remove(self)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


def test_the_kind_wanted_longest_ago_makes_room_and_clearing_ends_all():
    alive = set()

    async def make():
        return Thing(alive)

    async def scenario():
        stocks = Stocks(600)
        for kind in range(KIND_LIMIT):
            stocks.fill(kind, 2, make)
        await until(lambda: len(alive) == 2 * KIND_LIMIT)
        first = set(alive)
        stocks.fill(0, 2, make)
        stocks.fill("new", 2, make)
        await until(lambda: len(alive - first) == len(first - alive) == 2)
        assert stocks.take(1) is None
        taken = {stocks.take(0), stocks.take("new")}
        await stocks.clear()
        assert alive == taken

    asyncio.run(scenario())


def test_an_unwanted_stock_ends_and_can_begin_again():
    made, alive = [], set()

    async def make():
        made.append(Thing(alive))
        return made[-1]

    async def scenario():
        stocks = Stocks(0.05)
        for count in (1, 2):
            stocks.fill("kind", 1, make)
            await until(lambda count=count: len(made) == count and not alive)
            assert stocks.take("kind") is None

    asyncio.run(scenario())
