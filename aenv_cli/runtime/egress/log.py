"""Each sandbox's record of egress. It lives in history.db, and as long as the sandbox's history."""

import time
from collections.abc import Sequence
from functools import partial

from aenv_cli.runtime.history import HistoryDatabase
from aenv_cli.runtime.machine.instance import Instance
from aenv_cli.runtime.machine.running import RunningMachines
from aenv_cli.runtime.network import Network
from aenv_cli.runtime.network.journal import Entry, gap


class EgressLog:
    def __init__(self, database: HistoryDatabase, running: RunningMachines) -> None:
        self._database, self._running = database, running
        self._network: Network | None = None
        running.on_add.add(self._follow)

    def _follow(self, sandbox_id: str, instance: Instance) -> None:
        self._network = instance.host.network
        self._network.record(instance.name, partial(self._database.add_egress, sandbox_id))

    async def read(self, sandbox_id: str) -> list[Entry]:
        """Return all up to this moment, oldest first."""
        if self._network:
            instance = self._running.get(sandbox_id)
            await self._network.flush_records(instance.name if instance else "")
        return self._database.egress(sandbox_id)

    def receive(self, sandbox_id: str, entries: Sequence[Entry] | None, former_node: str) -> None:
        """Take over the record of a sandbox that moves here. A node that has died hands over none."""
        missing = Entry(gap(f"node {former_node} did not hand over its record"), time.time(), time.time(), 1)
        self._database.add_egress(sandbox_id, [missing] if entries is None else entries)
