"""Best of N: prepare one sandbox, fork it for each attempt, and keep the attempt that passes most tests."""

import asyncio
import itertools
import time
from collections.abc import Sequence

import task

from aenv_cli.client import AsyncClient, AsyncSandbox

ATTEMPTS = list(itertools.product(*task.PROPOSALS))


async def prepare(sandbox: AsyncSandbox) -> None:
    await sandbox.files.upload(task.PROJECT, task.WORKDIR)
    await sandbox.exec(task.PREFIX, cwd=task.WORKDIR, check=True)


async def attempt(sandbox: AsyncSandbox, edits: Sequence[task.Edit]) -> int:
    source = await sandbox.files.read_text(task.SOURCE)
    for edit in edits:
        source = edit.apply(source)
    await sandbox.files.write(task.SOURCE, source)
    return task.passed(await sandbox.exec(task.TEST, cwd=task.WORKDIR, timeout=120))


async def by_forking(client: AsyncClient) -> list[int]:
    async with client.start(task.TEMPLATE) as parent:
        await prepare(parent)
        async with parent.fork(len(ATTEMPTS)) as forks:
            return await asyncio.gather(*map(attempt, forks, ATTEMPTS))


async def by_replaying(client: AsyncClient) -> list[int]:
    """What it takes without forks: each attempt repeats the prefix in a sandbox of its own."""

    async def replay(edits: Sequence[task.Edit]) -> int:
        async with client.start(task.TEMPLATE) as sandbox:
            await prepare(sandbox)
            return await attempt(sandbox, edits)

    return await asyncio.gather(*map(replay, ATTEMPTS))


async def main() -> None:
    async with AsyncClient() as client:
        async with client.start(task.TEMPLATE):
            pass  # The first start builds the template, which neither side should pay for.
        for way, search in (("forking", by_forking), ("replaying", by_replaying)):
            began = time.monotonic()
            scores = await search(client)
            best = ", ".join(edit.idea for edit in ATTEMPTS[scores.index(max(scores))])
            print(
                f"{way}: {time.monotonic() - began:.1f} s for {len(scores)} attempts, which scored {scores}"
            )
            print(f"  the best passes {max(scores)} of {task.TEST_COUNT} tests: {best}")


if __name__ == "__main__":
    asyncio.run(main())
