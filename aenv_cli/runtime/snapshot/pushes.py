"""A user's push. One that replaces a name again and again costs the home and the store only the live data."""

from aenv_cli.config import Settings
from aenv_cli.registry.access import Access
from aenv_cli.registry.progress import Progress
from aenv_cli.registry.reference import is_snapshot_url, parse_snapshot
from aenv_cli.registry.stores import PushResult
from aenv_cli.runtime.records import Snapshot
from aenv_cli.runtime.snapshot.compaction import Compactor
from aenv_cli.runtime.snapshot.transfers import PrefetchMode, Transfers


class Pushes:
    def __init__(self, settings: Settings, compactor: Compactor, transfers: Transfers) -> None:
        self._grace_seconds = settings.store_grace_hours * 3600
        self._compactor = compactor
        self._transfers = transfers

    async def push(
        self,
        snapshot: Snapshot,
        destination: str,
        access: Access,
        progress: Progress,
        *,
        prefetch: PrefetchMode,
        prefetch_cmd: str = "",
    ) -> PushResult:
        if is_snapshot_url(destination):
            parse_snapshot(destination, access)  # A mistake shows before the slow part.
        await self._compactor.before_push(snapshot.id, destination, progress)
        result = await self._transfers.push(
            snapshot,
            destination,
            access,
            progress,
            prefetch=prefetch,
            prefetch_cmd=prefetch_cmd,
            grace_seconds=self._grace_seconds,
        )
        if is_snapshot_url(destination):
            self._transfers.sources.note(destination, snapshot)
        return result
