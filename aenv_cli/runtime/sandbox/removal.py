"""Removing a sandbox, for whatever reason."""

from collections.abc import Awaitable, Callable

from aenv_cli.runtime.machine.instance import Ending
from aenv_cli.runtime.records import Sandbox
from aenv_cli.runtime.sandbox.records import SandboxRecords
from aenv_cli.runtime.sandbox.supervisor import Supervisor


class Remover:
    def __init__(
        self, records: SandboxRecords, supervisor: Supervisor, *first: Callable[[Sandbox], Awaitable[None]]
    ) -> None:
        """Each of `first` settles what is to outlive a sandbox. If one fails, the sandbox stays."""
        self._records = records
        self._supervisor = supervisor
        self._first = first

    async def remove(self, sandbox: Sandbox, cause: str = "removed") -> None:
        """The caller holds its lock."""
        for settle in self._first:
            await settle(sandbox)
        self._records.delete(sandbox, cause)
        await self._supervisor.retire(sandbox.id, Ending.REMOVED)
