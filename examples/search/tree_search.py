"""Best-first search: each state is a snapshot, and one sandbox rolls back to whichever is to be expanded."""

import time
from contextlib import ExitStack
from typing import NamedTuple

import task

from aenv_cli.client import Client, Sandbox, Snapshot

Path = tuple[task.Edit, ...]


class State(NamedTuple):
    score: int
    path: Path
    snapshot: Snapshot


def prepare(sandbox: Sandbox) -> None:
    sandbox.files.upload(task.PROJECT, task.WORKDIR)
    sandbox.exec(task.PREFIX, cwd=task.WORKDIR, check=True)


def step(sandbox: Sandbox, edit: task.Edit) -> int:
    sandbox.files.write(task.SOURCE, edit.apply(sandbox.files.read_text(task.SOURCE)))
    return task.passed(sandbox.exec(task.TEST, cwd=task.WORKDIR, timeout=120))


def search(client: Client, cleanup: ExitStack) -> list[State]:
    """Return the states in the order that they were reached, from the root to the solution."""
    sandbox = cleanup.enter_context(client.start(task.TEMPLATE))

    def save(score: int, path: Path) -> State:
        snapshot = sandbox.snapshot()
        cleanup.callback(client.remove_snapshot, snapshot)
        return State(score, path, snapshot)

    prepare(sandbox)
    reached = [save(0, ())]
    frontier = reached.copy()
    while frontier:
        parent = max(frontier, key=lambda state: state.score)
        frontier.remove(parent)
        for edit in task.PROPOSALS[len(parent.path)]:
            sandbox.rollback(parent.snapshot)
            child = save(step(sandbox, edit), (*parent.path, edit))
            print(f"{'  ' * len(child.path)}{edit.idea}: {child.score} of {task.TEST_COUNT} tests pass")
            reached.append(child)
            if child.score == task.TEST_COUNT:
                return reached
            if len(child.path) < len(task.PROPOSALS):
                frontier.append(child)
    raise SystemExit("no sequence of proposals fixes the project")


def replay(client: Client, path: Path) -> None:
    """What reaching a state takes without snapshots: the prefix and every step, from the beginning."""
    with client.start(task.TEMPLATE) as sandbox:
        prepare(sandbox)
        for edit in path:
            step(sandbox, edit)


def main() -> None:
    with Client() as client, ExitStack() as cleanup:
        client.start(task.TEMPLATE).remove()  # The first start builds the template.
        began = time.monotonic()
        root, *tried = search(client, cleanup)
        print(f"rolling back: {time.monotonic() - began:.1f} s for {len(tried)} states")
        for path, kind in client.diff(root.snapshot, tried[-1].snapshot):
            print(f"  the solution {kind} {path}")
        began = time.monotonic()
        for state in tried:
            replay(client, state.path)
        print(f"replaying: {time.monotonic() - began:.1f} s for the same states")


if __name__ == "__main__":
    main()
