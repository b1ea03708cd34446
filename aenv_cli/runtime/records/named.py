"""The base of the records that a project knows by name: volumes, private networks and secrets."""

from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.projects import qualified, shown


class NamedRecord(Record):
    id: str
    name: str
    project: str = ""

    @property
    def key(self) -> str:
        """Its name among those of all projects."""
        return qualified(self.name, self.project)

    @property
    def label(self) -> str:
        """Its name as the caller knows it."""
        return shown(self.key)
