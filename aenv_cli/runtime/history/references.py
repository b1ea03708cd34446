"""SANDBOX@STEP, which stands for the snapshot that followed a step."""

import re
from collections.abc import Callable
from contextlib import suppress

from aenv_cli.errors import NotFound
from aenv_cli.runtime.coordinator import Coordinator
from aenv_cli.runtime.history.service import History
from aenv_cli.runtime.records import Sandbox, is_id
from aenv_cli.runtime.snapshot.service import Snapshots

# An image's digest has a colon after the `@`, so it never matches.
_STEP = re.compile(r"(.+)@([0-9]{1,18})")


class StepReferences:
    def __init__(
        self,
        history: History,
        snapshots: Snapshots,
        look_up: Callable[[str], Sandbox | None],
        coordinator: Coordinator,
    ) -> None:
        self._history = history
        self._snapshots = snapshots
        self._look_up = look_up
        self._coordinator = coordinator

    async def resolve(self, reference: str) -> str:
        """Return the name of a step's snapshot, and any other reference as it is.

        A snapshot or a sandbox that has the whole text as its name comes first.
        """
        match = _STEP.fullmatch(reference)
        if not match or self._snapshots.exactly(reference) or self._look_up(reference):
            return reference
        sandbox, number = match[1], int(match[2])
        sandbox_id = sandbox if is_id(sandbox) else await self._identify(sandbox)
        if not sandbox_id and re.search("[/:]", sandbox):  # It may be a path or a URL.
            return reference
        if not sandbox_id:
            raise NotFound(
                f"no snapshot {reference!r}, and no sandbox {sandbox!r}", hint="`aenv ls` lists the sandboxes"
            )
        if self._snapshots.exactly(name := self._history.snapshot_name(sandbox_id, number)):
            return name
        raise self._explain(sandbox_id, number)

    async def _identify(self, reference: str) -> str:
        if found := self._look_up(reference):
            return found.id
        # A name may have passed from a sandbox that was removed here to one on another node.
        if elsewhere := await self._coordinator.identify(reference):
            return elsewhere
        removal = self._history.removal(reference)
        return removal.sandbox_id if removal else ""

    def _explain(self, sandbox_id: str, number: int) -> NotFound:
        message, hint = f"sandbox {sandbox_id} has no snapshot of step {number}", ""
        with suppress(NotFound):  # In a cluster, the history may be on another node.
            step = next((one for one in self._history.find(sandbox_id).steps if one.number == number), None)
            if step and step.snapshot_error:
                message += f": {step.snapshot_error}"
            elif step and step.status is None:
                message += f": nobody has seen that command end ({step.cause})"
            elif step:
                hint = "only a sandbox that was started with --record has them"
        return NotFound(message, hint=hint or f"`aenv history {sandbox_id}` lists its steps")
