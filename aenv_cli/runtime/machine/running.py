"""The machines that run this node's sandboxes, by the sandbox's ID."""

from collections.abc import Iterator, Mapping

from aenv_cli.observers import Observers
from aenv_cli.runtime.machine.instance import Instance


class RunningMachines(Mapping[str, Instance]):
    def __init__(self) -> None:
        self._instances: dict[str, Instance] = {}
        self.on_add = Observers[[str, Instance]]()
        # Told when the last machine has gone.
        self.on_empty = Observers[[]]()

    def __getitem__(self, sandbox_id: str) -> Instance:
        return self._instances[sandbox_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._instances)

    def __len__(self) -> int:
        return len(self._instances)

    @property
    def names(self) -> set[str]:
        """The machines' own names, which their folders and attachments carry."""
        return {instance.name for instance in self._instances.values()}

    def add(self, sandbox_id: str, instance: Instance) -> None:
        self._instances[sandbox_id] = instance
        self.on_add.notify(sandbox_id, instance)

    def take(self, sandbox_id: str) -> Instance | None:
        instance = self._instances.pop(sandbox_id, None)
        if instance and not self._instances:
            self.on_empty.notify()
        return instance
