"""Removing the copies that were made for forks, some time after their sandboxes."""

import asyncio
import logging

from aenv_cli.errors import AenvError
from aenv_cli.runtime.tasks import in_background
from aenv_cli.runtime.volumes.service import Volumes

log = logging.getLogger(__name__)

_INTERVAL = 600


class CopyExpiry:
    def __init__(self, volumes: Volumes) -> None:
        self._volumes = volumes
        self._task: asyncio.Task[object] | None = None

    def start(self) -> None:
        self._task = in_background(self._keep_pruning(), "remove expired copies of volumes")

    async def _keep_pruning(self) -> None:
        while True:
            try:
                for volume in await self._volumes.prune(expired=True):
                    log.info("removed volume %s, a copy that had expired", volume.label)
            except AenvError as error:
                log.warning("cannot remove the expired copies of volumes: %s", error)
            await asyncio.sleep(_INTERVAL)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
