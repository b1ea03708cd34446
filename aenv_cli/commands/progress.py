"""A transfer's progress: bars on a terminal, and a line for each new step elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from aenv_cli.client import Step
from aenv_cli.client.models import Progress
from aenv_cli.commands.output import is_fancy, printable, say, size


@contextmanager
def showing_progress() -> Iterator[Progress]:
    with ExitStack() as stack:
        display: Progress | None = None

        def show(step: Step) -> None:
            nonlocal display
            # Most starts have no steps, and should not pay for importing rich.
            display = display or (stack.enter_context(_bars()) if is_fancy(sys.stderr) else _lines())
            display(step)

        yield show


def _lines() -> Progress:
    actions: dict[str, str] = {}

    def show(step: Step) -> None:
        if actions.get(step.subject) != step.action:
            actions[step.subject] = step.action
            say(f"{step.subject}: {step.action}")

    return show


@contextmanager
def _bars() -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    def text(field: str) -> progress.TextColumn:
        return progress.TextColumn(f"{{task.fields[{field}]}}", markup=False)

    columns = (text("subject"), text("action"), progress.BarColumn(24), text("amount"))
    tasks: dict[str, progress.TaskID] = {}
    with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:

        def show(step: Step) -> None:
            amount = f"{size(step.done)} of {size(step.total)}" if step.total and step.total > 1 else ""
            subject, action = printable(step.subject), printable(step.action)
            if step.subject not in tasks:
                tasks[step.subject] = bars.add_task(
                    "", total=None, subject=subject, action=action, amount=amount
                )
            bars.update(
                tasks[step.subject], completed=step.done, total=step.total, action=action, amount=amount
            )

        yield show
