"""What the storage process has fetched and served, for the node's metrics."""

import asyncio
from contextlib import suppress

from aenv_cli.errors import AenvError
from aenv_cli.runtime.sandbox.supervisor import Supervisor
from aenv_cli.runtime.storage import Stats

_ANSWER_SECONDS = 2


async def block_traffic(supervisor: Supervisor) -> Stats | None:
    """Return None if there is no storage process, or it does not answer. The other metrics still count."""
    with suppress(AenvError, TimeoutError):
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await (await supervisor.services()).storage.stats() if supervisor.was_in_use else None
    return None
