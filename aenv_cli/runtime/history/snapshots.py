"""The snapshots of recorded steps. They are ordinary ones, which only their names tie to a history."""

from aenv_cli.runtime.catalog import Catalog
from aenv_cli.runtime.history.database import HistoryDatabase
from aenv_cli.runtime.history.models import step_name
from aenv_cli.runtime.projects import current_project, qualified
from aenv_cli.runtime.snapshot.service import Snapshots
from aenv_cli.runtime.tasks import in_turns


class StepSnapshots:
    def __init__(self, catalog: Catalog, snapshots: Snapshots, history: HistoryDatabase) -> None:
        self._table = catalog.snapshots
        self._sandboxes = catalog.sandboxes
        self._snapshots = snapshots
        self._history = history

    def name(self, sandbox_id: str, number: int | str) -> str:
        """A step's name as the caller finds it. To the operator, that of a project's sandbox is qualified."""
        known = (
            None
            if current_project()
            else self._sandboxes.get(sandbox_id) or self._history.removal(sandbox_id)
        )
        return qualified(step_name(sandbox_id, number), known.project if known else "")

    def numbers(self, sandbox_id: str) -> set[int]:
        prefix = self.name(sandbox_id, "")
        endings = (name.removeprefix(prefix) for name in self._table.names_under(prefix))
        return {int(ending) for ending in endings if ending.isdecimal()}

    def remove(self, sandbox_id: str, number: int) -> None:
        """A snapshot that has been given another name stays under that one."""
        if self._table.named(name := self.name(sandbox_id, number)):
            self._snapshots.remove(name)

    async def remove_all(self, sandbox_id: str) -> None:
        async for number in in_turns(self.numbers(sandbox_id)):
            self.remove(sandbox_id, number)
