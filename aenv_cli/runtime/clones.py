"""Throw-away runs of a snapshot, which learn something about it and leave it as it is."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from aenv_cli.errors import AenvError
from aenv_cli.registry.manifest import Manifest, Prefetch
from aenv_cli.runtime.guest import Guest
from aenv_cli.runtime.host import Host
from aenv_cli.runtime.instance import Instance
from aenv_cli.runtime.network import EgressRules

_COMMAND_TIMEOUT = 30


@contextlib.asynccontextmanager
async def clone(host: Host, manifest: Manifest, *, recording: bool = False) -> AsyncIterator[Instance]:
    # The snapshot's processes run for a moment, and must not repeat a request of theirs to the world.
    closed = EgressRules.parse(internet=False)
    instance = await Instance.launch(host, manifest, hostname="clone", egress=closed, recording=recording)
    try:
        yield instance
    finally:
        await instance.destroy()


async def record_prefetch(host: Host, manifest: Manifest) -> Prefetch:
    """Note what a restore and its first command read."""
    async with clone(host, manifest, recording=True) as instance:
        guest = Guest(await instance.agent(), manifest.config, {}, "")
        with contextlib.suppress(AenvError, TimeoutError):  # The image may have no shell.
            async with asyncio.timeout(_COMMAND_TIMEOUT):
                await guest.agent.run(guest.command(["/bin/sh", "-c", "env"]))
        return await instance.recorded()
