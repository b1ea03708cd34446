"""Each sandbox's commands, as their protocols report them."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from aenv_cli.errors import AenvError, GuestUnresponsive, NotFound
from aenv_cli.runtime.history.database import STEP_LIMIT, HistoryDatabase
from aenv_cli.runtime.history.events import Events, NodeEvent
from aenv_cli.runtime.history.models import SandboxHistory, Step, step_name
from aenv_cli.runtime.history.snapshots import StepSnapshots
from aenv_cli.runtime.records import Sandbox, now
from aenv_cli.runtime.tasks import uninterruptible

COMMAND_LIMIT = 1000
_SILENT = "guest_unresponsive"
# The events that cut a sandbox's commands off from their callers, and the cause if the event has none.
_INTERRUPTIONS = {
    "paused": "paused",
    "idled": "paused",
    "rolled_back": "rolled_back",
    "crashed": "crashed",
    "removed": "removed",
    "main_exited": "stopped",
}


class History:
    """A history is never worth a command, so the methods that report one raise nothing."""

    def __init__(
        self,
        database: HistoryDatabase,
        events: Events,
        snapshots: StepSnapshots,
        look_up: Callable[[str], Sandbox | None],
        save_step: Callable[[str, str], Awaitable[object]],
    ) -> None:
        """`save_step` takes a snapshot of the sandbox with an ID, under a name."""
        self._database = database
        self._events = events
        self._snapshots = snapshots
        self._look_up = look_up
        self._save_step = save_step
        # The steps that somebody follows, by sandbox and command. They are stored as `node_died`, which is
        # what they come to if nothing more is written.
        self._running: dict[str, dict[str, Step]] = {}
        self.removal, self.snapshot_name = database.removal, snapshots.name
        events.on_event.add(self._follow)

    def begin(self, sandbox_id: str, command_id: str, command: str, *, session: str = "") -> None:
        """`command_id` is the same at a later attach, and in a fork."""
        if not (sandbox := self._look_up(sandbox_id)):
            return
        with suppress(AenvError):
            step = Step(
                number=self._next_number(sandbox),
                command_id=command_id,
                command=_shortened(command),
                session=_shortened(session),
                started_at=now(),
                cause="running",
            )
            self._open(sandbox_id, step)
            self._events.publish("command_started", sandbox, **_attributes(step))
            if sandbox.options.record and step.number > STEP_LIMIT:
                self._snapshots.remove(sandbox_id, step.number - STEP_LIMIT)

    def _next_number(self, sandbox: Sandbox) -> int:
        """Rows can be lost, as in a power cut, and a snapshot's name must never get a second meaning."""
        taken = {step.number for step in self._running.get(sandbox.id, {}).values()}
        if sandbox.options.record:
            taken |= self._snapshots.numbers(sandbox.id)
        return max(self._database.next_step(sandbox.id), max(taken, default=0) + 1)

    def attach(self, sandbox_id: str, command_id: str, command: str, *, session: str = "") -> None:
        """Follow a command again. One that came with a fork or a snapshot becomes a step of this sandbox."""
        with suppress(AenvError):
            step = self._database.step_of(sandbox_id, command_id)
            if step is None:
                self.begin(sandbox_id, command_id, command, session=session)
            elif step.status is None:
                self._open(sandbox_id, step.but(cause="running"))

    def _open(self, sandbox_id: str, step: Step) -> None:
        self._running.setdefault(sandbox_id, {})[step.command_id] = step
        self._database.put(sandbox_id, step.but(cause="node_died"))

    def _close(self, sandbox_id: str, command_id: str) -> Step | None:
        steps = self._running.get(sandbox_id, {})
        step = steps.pop(command_id, None)
        if not steps:
            self._running.pop(sandbox_id, None)
        return step

    def leave(self, sandbox_id: str, command_id: str, error: BaseException | None = None) -> None:
        """Nobody follows the command any more, perhaps because of an `error`."""
        is_silent = isinstance(error, GuestUnresponsive) or type(error) is AenvError
        self._cut_off(sandbox_id, command_id, _SILENT if is_silent else "detached")

    def _cut_off(self, sandbox_id: str, command_id: str, cause: str) -> None:
        if step := self._close(sandbox_id, command_id):
            self._database.put(sandbox_id, step.but(cause=cause))

    async def end(self, sandbox_id: str, command_id: str, status: int, cause: str) -> Step | None:
        """Return the step, after its snapshot if the sandbox records. Only a command's first end counts."""
        step = self._close(sandbox_id, command_id)
        with suppress(AenvError):
            step = step or self._database.step_of(sandbox_id, command_id)
        if step is None or step.status is not None:
            return step
        was_undone = step.cause == "rolled_back"
        step = step.but(seconds=(now() - step.started_at).total_seconds(), status=status, cause=cause)
        sandbox = self._look_up(sandbox_id)
        if sandbox and sandbox.options.record and not was_undone:
            step = await self._record(sandbox_id, step)
        else:
            self._database.put(sandbox_id, step)
        if sandbox:
            self._events.publish("command_ended", sandbox, cause=cause, **_attributes(step))
        return step

    @uninterruptible
    async def _record(self, sandbox_id: str, step: Step) -> Step:
        self._database.put(sandbox_id, step.but(snapshot_error="the node died while it was being taken"))
        name = step_name(sandbox_id, step.number)
        try:
            await self._save_step(sandbox_id, name)
            step = step.but(snapshot=name)
        except AenvError as error:
            step = step.but(snapshot_error=error.message)
        self._database.put(sandbox_id, step)
        return step

    def _follow(self, event: NodeEvent) -> None:
        sandbox_id = event.sandbox_id
        if event.kind == "moved_out":
            self._database.forget(sandbox_id)
        elif event.kind in _INTERRUPTIONS:
            # Why a main process has ended says nothing of the commands beside it.
            cause = (event.kind != "main_exited" and event.cause) or _INTERRUPTIONS[event.kind]
            for command_id in list(self._running.get(sandbox_id, ())):
                self._cut_off(sandbox_id, command_id, cause)
            # A crash breaks the link to the guest before the node knows what kind of crash it is.
            for step in self._database.steps(sandbox_id) if event.kind == "crashed" else ():
                if step.cause == _SILENT:
                    self._database.put(sandbox_id, step.but(cause=cause))

    def receive(self, sandbox_id: str, history: SandboxHistory | None, former_node: str) -> None:
        """Take over the history of a sandbox that moves here. A node that has died hands over none."""
        if history is None:
            next_step = max(self._snapshots.numbers(sandbox_id), default=0) + 1
            missing = f"node {former_node} did not hand over the steps that ran there"
            history = SandboxHistory(sandbox_id=sandbox_id, next_step=next_step, missing=missing)
        self._database.replace(history)

    @uninterruptible
    async def clear(self, reference: str) -> None:
        """Drop a sandbox's steps and their snapshots. Later steps count on, so no name comes twice."""
        history = self.find(reference)
        missing = f"the steps before step {history.next_step} were cleared" if history.next_step > 1 else ""
        self._running.pop(history.sandbox_id, None)
        self._database.replace(history.model_copy(update={"steps": (), "missing": missing}))
        await self._snapshots.remove_all(history.sandbox_id)

    def find(self, reference: str) -> SandboxHistory:
        """Find the history of a sandbox, also of a removed one, by its ID, its name or a prefix of the ID."""
        removal = None
        if sandbox := self._look_up(reference):
            sandbox_id, name = sandbox.id, sandbox.options.name
        elif removal := self._database.removal(reference):
            sandbox_id, name = removal.sandbox_id, removal.name
        else:
            raise NotFound(
                f"no sandbox {reference!r}, and no history of one", hint="`aenv ls` lists the sandboxes"
            )
        running = {step.number: step for step in self._running.get(sandbox_id, {}).values()}
        kept = self._snapshots.numbers(sandbox_id)
        steps = []
        for stored in self._database.steps(sandbox_id):
            step = running.get(stored.number, stored)
            if step.number in kept:
                step = step.but(snapshot=step_name(sandbox_id, step.number), snapshot_error="")
            elif step.snapshot:
                step = step.but(snapshot="", snapshot_error="it has been removed")
            steps.append(step)
        first, missing = self._database.gap(sandbox_id)
        if steps and steps[-1].number - first >= STEP_LIMIT:
            missing = f"only the last {STEP_LIMIT} steps are kept"
        elif steps and len(steps) <= steps[-1].number - first:
            missing = missing or "some steps could not be written"
        return SandboxHistory(
            sandbox_id=sandbox_id,
            name=name,
            steps=tuple(steps),
            next_step=self._database.next_step(sandbox_id),
            missing=missing,
            removal=removal,
        )


def _shortened(text: str) -> str:
    """An argument may be of any length, and hold bytes that are not text."""
    shown = text[:COMMAND_LIMIT].encode(errors="backslashreplace").decode()
    return shown + "…" if len(text) > COMMAND_LIMIT else shown


def _attributes(step: Step) -> dict[str, str]:
    facts = step.model_dump(
        include={"command_id", "command", "session", "status", "snapshot", "snapshot_error"}
    )
    return {"step": str(step.number)} | {
        key: str(value) for key, value in facts.items() if value not in (None, "")
    }
