"""Throw-away runs of a snapshot, which learn something about it and leave it as it is."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from aenv_cli.errors import InvalidInput
from aenv_cli.registry.manifest import Manifest, Prefetch
from aenv_cli.runtime.folders import Share
from aenv_cli.runtime.machine.guest import Guest
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.machine.services import HostServices
from aenv_cli.runtime.network import EgressRules

PREFETCH_CMD_SECONDS = 120
_CANNOT_RUN = (126, 127)


@contextlib.asynccontextmanager
async def clone(
    host: HostServices,
    manifest: Manifest,
    *,
    hostname: str = "clone",
    recording: bool = False,
    shares: Sequence[Share] = (),
) -> AsyncIterator[Instance]:
    # The snapshot's processes run for a moment, and must not repeat a request of theirs to the world.
    closed = EgressRules.parse(internet=False)
    instance = await Instance.launch(
        host, manifest, hostname=hostname, egress=closed, recording=recording, shares=shares
    )
    try:
        yield instance
    finally:
        await instance.destroy()


async def record_prefetch(host: HostServices, manifest: Manifest, command: str = "") -> Prefetch:
    """Note what a restore, or a boot, and its first commands read."""
    async with clone(host, manifest, recording=True) as instance:
        guest = Guest(await instance.agent(), manifest.config, {}, "")
        await guest.try_shell()
        if command:
            await _run_for_reads(guest, command)
        return await instance.recorded()


async def _run_for_reads(guest: Guest, command: str) -> None:
    with contextlib.suppress(TimeoutError):  # It may be a server, which has read what it needs by now.
        async with asyncio.timeout(PREFETCH_CMD_SECONDS):
            done = await guest.agent.run(guest.command(guest.shell(command)))
        # Any other status may be the command's right one: a task's tests fail until it is solved.
        if done.exit_code in _CANNOT_RUN:
            said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
            raise InvalidInput(
                f"the prefetch command `{command}` cannot run: {said}", hint="try it with `aenv run`"
            )
