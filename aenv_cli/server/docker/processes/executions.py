"""The execs that a node knows: all that run, and the latest of the others."""

import asyncio
import time
from collections import OrderedDict

from aenv_cli.errors import Conflict, NotFound
from aenv_cli.runtime.projects import sees
from aenv_cli.server.docker.processes.execution import Execution

# Of the execs that do not run, a node remembers so many.
REMEMBERED = 4096
# Past so many characters in their commands and variables, it keeps only those of the last seconds.
REMEMBERED_SIZE, _RECENT_SECONDS = 32 << 20, 60


class Executions:
    def __init__(self, tasks: set["asyncio.Task[None]"]) -> None:
        self._tasks = tasks
        self._running: dict[str, Execution] = {}
        self._at_rest: OrderedDict[str, Execution] = OrderedDict()
        self._rested_at: dict[str, float] = {}
        self._size_at_rest = 0

    def add(self, execution: Execution) -> None:
        self._running.pop(execution.id, None)
        self._at_rest[execution.id] = execution
        self._rested_at[execution.id] = time.monotonic()
        self._size_at_rest += execution.size
        while self._is_surplus(oldest := next(iter(self._at_rest))):
            self._take_out(oldest)

    def _is_surplus(self, exec_id: str) -> bool:
        is_old = time.monotonic() - self._rested_at[exec_id] > _RECENT_SECONDS
        return len(self._at_rest) > REMEMBERED or (is_old and self._size_at_rest > REMEMBERED_SIZE)

    def _take_out(self, exec_id: str) -> None:
        if execution := self._at_rest.pop(exec_id, None):
            del self._rested_at[exec_id]
            self._size_at_rest -= execution.size

    def find(self, exec_id: str) -> Execution:
        execution = self._running.get(exec_id) or self._at_rest.get(exec_id)
        if execution and sees(execution.project) and not execution.is_lost:
            return execution
        raise NotFound(f"No such exec instance: {exec_id}")

    def start(self, execution: Execution) -> "asyncio.Task[None]":
        if execution.is_started:
            raise Conflict(f"exec command {execution.id} has already run")
        execution.is_started = True
        self._take_out(execution.id)
        self._running[execution.id] = execution
        self._tasks.add(task := asyncio.create_task(execution.run()))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self.add(execution))
        return task
