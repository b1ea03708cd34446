"""Checkpoints, which bound what a running sandbox loses when its node dies."""

import asyncio
import logging

from aenv_cli.cluster.ownership.sync import OwnerSync
from aenv_cli.errors import AenvError, NotFound
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.private_networks import Groups
from aenv_cli.runtime.records import Sandbox, now

log = logging.getLogger(__name__)

_CHECKPOINTS_AT_ONCE = 4


async def take_checkpoints(core: Core, groups: Groups, sync: OwnerSync) -> None:
    """Snapshot each running sandbox whose last snapshot is older than the interval, and in the store.

    The members of a network are saved at one moment, when the one with the oldest snapshot is due.
    """
    turns = asyncio.Semaphore(_CHECKPOINTS_AT_ONCE)

    def is_due(sandbox: Sandbox) -> bool:
        last = max(sandbox.started_at, core.snapshots.get(sandbox.snapshot_id).manifest.created)
        is_old = (now() - last).total_seconds() >= core.settings.checkpoint_seconds
        return is_old and sandbox.state == "running" and not sync.is_uploading(sandbox.id)

    async def checkpoint(sandbox_id: str) -> None:
        async with turns:
            try:
                if any(map(is_due, core.members.group_of(sandbox_id) or [core.records.find(sandbox_id)])):
                    await groups.checkpoint_with(sandbox_id)
            except NotFound:
                pass
            except AenvError as error:
                log.warning("cannot take a checkpoint: %s", error, extra={"sandbox": sandbox_id})

    await asyncio.gather(*map(checkpoint, core.members.one_of_each_group(core.running)))
