"""Emptying a node: every sandbox migrates to another."""

import asyncio
from collections.abc import Callable

from aenv_cli.cluster.scheduling.admission import Admission
from aenv_cli.cluster.scheduling.migration import Migrations
from aenv_cli.errors import AenvError
from aenv_cli.runtime.core import Core

_MIGRATIONS_AT_ONCE, _ROUNDS = 4, 3


async def drain(
    core: Core,
    admission: Admission,
    migrations: Migrations,
    on_moved: Callable[[int, int], None],
) -> tuple[int, list[AenvError]]:
    """Return how many went, and why the others stayed."""
    turns, moved = asyncio.Semaphore(_MIGRATIONS_AT_ONCE), 0
    failures: list[AenvError] = []

    async def move(sandbox_id: str, total: int) -> None:
        nonlocal moved
        async with turns:
            try:
                gone = await migrations.give(sandbox_id)
                moved += gone
                on_moved(moved, total)
            except AenvError as error:
                if core.records.get(sandbox_id):
                    failures.append(AenvError(f"sandbox {sandbox_id} stays: {error}", hint=error.hint))

    # Later rounds take those that were still starting, and try the failures again.
    for _ in range(_ROUNDS):
        while admission.launching:
            await asyncio.sleep(0.1)
        failures.clear()
        here = [sandbox.id for sandbox in core.records.by_start()]
        await asyncio.gather(*(move(one, moved + len(here)) for one in core.members.one_of_each_group(here)))
    await migrations.handovers.settled()
    return moved, failures
