"""Leaving out of a snapshot what the guest can do without: its cache of the disks, and its free pages."""

import asyncio
from contextlib import suppress

from aenv_cli.errors import AenvError
from aenv_cli.runtime.agent.memory import PageMap
from aenv_cli.runtime.machine.instance import Instance

# Below these, asking the guest takes longer than storing the pages.
LEAST_WRITTEN_BYTES = 24 << 20
LEAST_CACHE_BYTES = 16 << 20
# A guest that hangs is saved as it is.
_ANSWER_SECONDS = 2
_TRIM_SECONDS = 10


async def is_worth_trimming(instance: Instance) -> bool:
    """Once true, it stays so for the run, although the balloon lowers the count of written pages.

    The VMM keeps the old content of the other free pages, which would look new beside the stored zeros.
    """
    if not instance.has_written_much:
        size = instance.manifest.memory_mb << 20
        with suppress(OSError):  # The VMM has exited, which the freeze reports.
            instance.has_written_much = await instance.machine.has_written(LEAST_WRITTEN_BYTES, size)
    return instance.has_written_much


async def trim(instance: Instance) -> PageMap | None:
    """Have the guest free a large cache, and return where its free pages are recorded, if it can tell.

    The guest may go on to use any page. What is free is decided only once it is frozen.
    """
    page_map = None
    with suppress(AenvError, TimeoutError):  # Its agent may also be too old.
        async with asyncio.timeout(_ANSWER_SECONDS):
            memory = (await instance.agent()).memory
            surplus, page_map = await memory.report()
        if page_map and surplus >= LEAST_CACHE_BYTES and instance.host.settings.trim_cache:
            async with asyncio.timeout(_TRIM_SECONDS):
                await memory.trim_cache()
    return page_map
