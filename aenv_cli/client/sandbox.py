"""A handle on one sandbox."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from datetime import datetime
from typing import Self

from aenv_cli.client.connection import Connection, Query
from aenv_cli.client.files import Files
from aenv_cli.client.models import (
    Change,
    Completed,
    Json,
    LogLine,
    SandboxInfo,
    Snapshot,
    error_of,
    reference_of,
)
from aenv_cli.client.process import CommandFailed, Process
from aenv_cli.errors import AenvError, NotFound
from aenv_cli.frames import Kind

_CONSOLE_LINE_LIMIT = 64 << 10


class Sandbox:
    """As a context manager it removes the sandbox at the end."""

    def __init__(self, connection: Connection, known: str | Json) -> None:
        self._connection = connection
        self._reference = known if isinstance(known, str) else ""
        self._info = None if isinstance(known, str) else SandboxInfo.parse(known)

    def __repr__(self) -> str:
        return f"<Sandbox {self.reference}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(NotFound):
            self.remove()

    @property
    def reference(self) -> str:
        """The ID once it is known, and until then what the handle was made from."""
        return self._info.id if self._info else self._reference

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def info(self) -> SandboxInfo:
        """The record as this handle last saw it."""
        return self._info or self.refresh()

    @property
    def files(self) -> Files:
        return Files(self._connection, self.reference)

    def refresh(self) -> SandboxInfo:
        return self._update("GET", "/sandbox")

    def _update(self, method: str, path: str, body: Json | None = None) -> SandboxInfo:
        self._info = SandboxInfo.parse(self._connection.call(method, path, {"sandbox": self.reference}, body))
        return self._info

    def exec(
        self,
        command: str | Sequence[str],
        *,
        input: bytes | str | Iterable[bytes] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str = "",
        user: str = "",
        timeout: float | None = None,
        check: bool = False,
    ) -> Completed:
        """Run a list of arguments, or a line for the shell. A paused sandbox is resumed first."""
        with self.spawn(
            command, env=env, cwd=cwd, user=user, timeout=timeout, stdin=input is not None
        ) as process:
            if input is not None:
                process.feed(input.encode() if isinstance(input, str) else input)
            result = process.wait()
        if check and not result.ok:
            raise CommandFailed(result)
        return result

    def spawn(
        self,
        command: str | Sequence[str] | None,
        *,
        env: Mapping[str, str] | None = None,
        cwd: str = "",
        user: str = "",
        timeout: float | None = None,
        stdin: bool = False,
        terminal: tuple[int, int] | None = None,
        detach: bool = False,
    ) -> Process:
        """Start a command, or with None the image's own. With `detach` it runs on unheard."""
        if command is None:
            what: Json = {"defaultCommand": True}
        else:
            what = {"script": command} if isinstance(command, str) else {"argv": list(command)}
        how = {"env": dict(env or {}), "cwd": cwd, "user": user, "stdin": stdin, "terminal": terminal}
        return Process(self._connection, self.reference, what | how | {"timeout": timeout, "detach": detach})

    def shell(
        self, *, terminal: tuple[int, int] | None = None, env: Mapping[str, str] | None = None
    ) -> Process:
        """Start bash, or sh where the image has none, with its input open."""
        request = {"shell": True, "stdin": True, "terminal": terminal, "env": dict(env or {})}
        return Process(self._connection, self.reference, request)

    def pause(self, *, sync: bool = False) -> SandboxInfo:
        """With `sync`, return only once the state would survive a power cut."""
        return self._update("POST", "/sandbox/pause", {"sync": sync})

    def resume(self, *, timeout: int | None = None, cold: bool = False) -> SandboxInfo:
        """A crashed sandbox goes back to its last snapshot. `cold` boots its newest disk."""
        return self._update("POST", "/sandbox/resume", {"timeout": timeout, "cold": cold})

    def set_timeout(self, seconds: int) -> SandboxInfo:
        """Time out `seconds` from now. 0 is never."""
        return self._update("POST", "/sandbox/timeout", {"timeout": seconds})

    def snapshot(self, name: str = "", *, sync: bool = False) -> Snapshot:
        body = {"name": name, "sync": sync}
        return Snapshot.parse(
            self._connection.call("POST", "/sandbox/snapshot", {"sandbox": self.reference}, body)
        )

    def rollback(self, snapshot: Snapshot | str) -> SandboxInfo:
        """Go back to a snapshot, with its files and processes. The ID stays."""
        return self._update("POST", "/sandbox/rollback", {"snapshot": reference_of(snapshot)})

    def diff(self, since: Snapshot | str = "") -> list[Change]:
        """List the files that differ from a snapshot or another sandbox; by default its last snapshot."""
        return changes_between(self._connection, reference_of(since), self.id)

    def logs(self, *, follow: bool = False) -> Iterator[LogLine]:
        """Yield what happened to it, and its console. With `follow`, go on until it is removed."""
        query: Query = {"sandbox": self.reference, "follow": follow}
        rest = b""
        with closing(self._connection.stream("GET", "/sandbox/logs", query)) as frames:
            for kind, payload in frames:
                if kind == Kind.EVENT:
                    event = json.loads(payload)
                    yield LogLine("node", datetime.fromisoformat(event["time"]), event["message"])
                else:
                    *lines, rest = (rest[-_CONSOLE_LINE_LIMIT:] + payload).split(b"\n")
                    yield from map(_console_line, lines)
        if rest:
            yield _console_line(rest)

    def fork(self, count: int = 1, *, timeout: int | None = None, partial: bool = False) -> "Sandboxes":
        """Start copies, with this one's files and processes.

        If any fails, ForkFailed is raised and the others are removed. With `partial` they stay, in `started`.
        """
        body = {"count": count, "timeout": timeout}
        results = self._connection.call("POST", "/sandbox/fork", {"sandbox": self.reference}, body)
        children = Sandboxes(Sandbox(self._connection, one["sandbox"]) for one in results if "sandbox" in one)
        if errors := [error_of(one["error"]) for one in results if "error" in one]:
            failure = ForkFailed(children, errors)
            if not partial:
                children.__exit__()
                children.clear()
            raise failure
        return children

    def remove(self) -> None:
        self._connection.call("DELETE", "/sandbox", {"sandbox": self.reference})


def _console_line(line: bytes) -> LogLine:
    return LogLine("console", None, line.rstrip(b"\r").decode(errors="replace"))


def changes_between(connection: Connection, old: str, new: str) -> list[Change]:
    return [Change(**change) for change in connection.operate("/diff", {"old": old, "new": new}, None)]


class Sandboxes(list[Sandbox]):
    """As a context manager it removes, at the end, those that are still in the list."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as stack:
            for sandbox in self:
                stack.push(sandbox)


class ForkFailed(AenvError):
    def __init__(self, started: Sandboxes, errors: list[AenvError]) -> None:
        total = len(started) + len(errors)
        super().__init__(f"{len(errors)} of {total} forks did not start: {errors[0]}", hint=errors[0].hint)
        self.started = started
        self.errors = errors
