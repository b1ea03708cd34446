"""A handle on one sandbox."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, closing, suppress
from datetime import datetime
from typing import Any, Self

from aenv_cli.client.connection import Connection, Query
from aenv_cli.client.driver import awaitable, blocking
from aenv_cli.client.egress import EgressEntry
from aenv_cli.client.experiments import patch_between
from aenv_cli.client.files import Files
from aenv_cli.client.grading import Graded, HiddenFiles, grade
from aenv_cli.client.history import History
from aenv_cli.client.logs import LogReader, OutputReader
from aenv_cli.client.main_process import Exit, OutputLine
from aenv_cli.client.models import (
    Change,
    Json,
    LogLine,
    SandboxInfo,
    Snapshot,
    error_of,
    reference_of,
)
from aenv_cli.client.process import CommandFailed, Process, start_process
from aenv_cli.client.results import Completed, Output, ProcessInfo
from aenv_cli.client.sessions import Session, SessionInfo
from aenv_cli.errors import AenvError, NotFound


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

    @blocking
    async def __exit__(self, *_: object) -> None:
        with suppress(NotFound):
            await awaitable(self.remove)()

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

    @blocking
    async def refresh(self) -> SandboxInfo:
        return await self._update("GET", "/sandbox")

    async def _call(self, method: str, path: str, body: Json | None = None) -> Any:
        return await self._connection.acall(method, path, {"sandbox": self.reference}, body)

    async def _update(self, method: str, path: str, body: Json | None = None) -> SandboxInfo:
        self._info = SandboxInfo.parse(await self._call(method, path, body))
        return self._info

    @blocking
    async def exec(
        self,
        command: str | Sequence[str],
        *,
        input: bytes | str | Iterable[bytes] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str = "",
        user: str = "",
        timeout: float | None = None,
        max_output: int | None = None,
        merge_output: bool = False,
        check: bool = False,
    ) -> Completed:
        """Run a list of arguments, or a line for the shell. A paused sandbox is resumed first.

        `max_output` keeps that many bytes of each stream, half from its head and half from its tail.
        `merge_output` gives both streams as `stdout`, in their true order.
        """
        with await awaitable(self.spawn)(
            command,
            env=env,
            cwd=cwd,
            user=user,
            timeout=timeout,
            stdin=input is not None,
            max_output=max_output,
            merge_output=merge_output,
        ) as process:
            if input is not None:
                await awaitable(process.feed)(input.encode() if isinstance(input, str) else input)
            result = await awaitable(process.wait)()
        if check and not result.ok:
            raise CommandFailed(result)
        return result

    @blocking
    async def spawn(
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
        max_output: int | None = None,
        merge_output: bool = False,
    ) -> Process:
        """Start a command, or with None the image's own. With `detach` it runs on until an `attach`."""
        if command is None:
            what: Json = {"defaultCommand": True}
        else:
            what = {"script": command} if isinstance(command, str) else {"argv": list(command)}
        how = {"env": dict(env or {}), "cwd": cwd, "user": user, "stdin": stdin, "terminal": terminal}
        request = what | how | {"timeout": timeout, "detach": detach}
        request |= _given(mergeOutput=merge_output) | (
            {} if max_output is None else {"maxOutput": max_output}
        )
        return await start_process(self._connection, self.reference, request)

    @blocking
    async def processes(self) -> list[ProcessInfo]:
        """List the commands that run, and those whose end nobody has read."""
        return [ProcessInfo.parse(row) for row in await self._call("GET", "/sandbox/processes")]

    @blocking
    async def attach(
        self, process_id: str, *, offset: int | None = None, max_output: int | None = None
    ) -> Process:
        """Go on with a command from its first unread byte, or from `offset`. Closing leaves it running."""
        info = self._info or await awaitable(self.refresh)()
        hint = self._connection.read_positions.get(info.id, process_id)
        request = {"processID": process_id, "offset": offset, "hint": hint, "maxOutput": max_output}
        return await start_process(self._connection, info.id, request, "/sandbox/attach")

    @blocking
    async def shell(
        self, *, terminal: tuple[int, int] | None = None, env: Mapping[str, str] | None = None
    ) -> Process:
        """Start bash, or sh where the image has none, with its input open."""
        request = {"shell": True, "stdin": True, "terminal": terminal, "env": dict(env or {})}
        return await start_process(self._connection, self.reference, request)

    def session(self, name: str = "default", *, user: str = "") -> Session:
        """Return a handle on a named shell, which keeps its folder and variables from step to step."""
        return Session(self._connection, self.reference, name, user)

    @blocking
    async def sessions(self) -> list[SessionInfo]:
        """List the named shells, oldest first."""
        rows = await self._call("GET", "/sandbox/sessions")
        return [SessionInfo(row["name"], row["user"], row["pid"], row["steps"]) for row in rows]

    @blocking
    async def pause(self, *, sync: bool = False) -> SandboxInfo:
        """With `sync`, return only once the state would survive a power cut."""
        return await self._update("POST", "/sandbox/pause", {"sync": sync})

    @blocking
    async def resume(self, *, timeout: int | None = None, cold: bool = False) -> SandboxInfo:
        """A crashed sandbox goes back to its last snapshot. `cold` boots its newest disk.

        One whose main process has ended runs it again.
        """
        return await self._update("POST", "/sandbox/resume", {"timeout": timeout, "cold": cold})

    @blocking
    async def stop(self, *, timeout: float | None = None, signal: str | int = "") -> Exit:
        """Signal the main process, and kill it after `timeout` seconds. The sandbox keeps its disk."""
        body = {"timeout": timeout, "signal": str(signal)}
        return Exit.parse(await self._connection.aoperate("/sandbox/stop", {"sandbox": self.reference}, body))

    @blocking
    async def wait(self, *, timeout: float | None = None) -> Exit:
        """Wait for the end of the main process. A paused sandbox is not woken."""
        query = {"sandbox": self.reference, "timeout": None if timeout is None else str(timeout)}
        return Exit.parse(await self._connection.aoperate("/sandbox/wait", query, None))

    def output(
        self, *, follow: bool = False, tail: int | None = None, since: datetime | None = None
    ) -> Iterator[OutputLine]:
        """Yield the lines that the main process has written. With `follow`, go on until it ends."""
        with closing(self._open_output(follow, tail, since)) as output:
            yield from iter(output.read, None)

    @blocking
    async def _open_output(self, follow: bool, tail: int | None, since: datetime | None) -> OutputReader:
        query: Query = {
            "sandbox": self.reference,
            "follow": follow,
            "tail": None if tail is None else str(tail),
            "since": since.astimezone().isoformat() if since else None,
        }
        return OutputReader(await self._connection.astream("GET", "/sandbox/output", query))

    @blocking
    async def set_timeout(self, seconds: int) -> SandboxInfo:
        """Time out `seconds` from now. 0 is never."""
        return await self._update("POST", "/sandbox/timeout", {"timeout": seconds})

    @blocking
    async def extension_params(self) -> Json:
        """Return its parameters for the node's extension."""
        return dict(await self._call("GET", "/sandbox/extension-params"))

    @blocking
    async def patch_extension_params(self, patch: Json) -> Json:
        """Have the node's extension apply a patch, and return the new parameters."""
        return dict(await self._call("POST", "/sandbox/extension-params", {"patch": patch}))

    @blocking
    async def snapshot(
        self,
        name: str = "",
        *,
        sync: bool = False,
        labels: Mapping[str, str] | None = None,
        expires_in: int = 0,
    ) -> Snapshot:
        """Save its disk and memory. A `name` that another snapshot has moves to the new one.

        `labels` join those of the sandbox. After `expires_in` seconds the node removes the snapshot.
        """
        body = {"name": name, "sync": sync} | _given(labels=dict(labels or {}), expiresIn=expires_in)
        return Snapshot.parse(await self._call("POST", "/sandbox/snapshot", body))

    @blocking
    async def rollback(self, snapshot: Snapshot | str) -> SandboxInfo:
        """Go back to a snapshot, with its files and processes. The ID stays."""
        return await self._update("POST", "/sandbox/rollback", {"snapshot": reference_of(snapshot)})

    @blocking
    async def diff(self, since: Snapshot | str = "") -> list[Change]:
        """List the files that differ from a snapshot or another sandbox; by default its last snapshot."""
        return await awaitable(changes_between)(self._connection, reference_of(since), self.id)

    @blocking
    async def patch(
        self, since: Snapshot | str = "", *, folder: str = "/", exclude: Sequence[str] = ()
    ) -> bytes:
        """Return what `diff` lists in `folder` as a patch, for `git apply` in a copy of that folder."""
        return await patch_between(self._connection, reference_of(since), self.reference, folder, exclude)

    @blocking
    async def grade(
        self,
        command: str | Sequence[str],
        *,
        files: HiddenFiles | None = None,
        protect: Sequence[str] = (),
        baseline: Snapshot | str = "",
        cold: bool = False,
        keep_processes: bool = False,
        env: Mapping[str, str] | None = None,
        cwd: str = "",
        user: str = "",
        timeout: float | None = None,
        max_output: int | None = None,
        merge_output: bool = False,
        on_output: Callable[[Output], object] | None = None,
    ) -> Graded:
        """Run a grader in a throw-away clone that has no network, and none of this one's processes.

        The paths in `protect` are put back as the template, or `baseline`, has them. `files` maps paths to
        their content, or to a local `Path`. `on_output` gets the output as it comes, in place of the result.
        """
        seal = {"baseline": reference_of(baseline), "cold": cold, "keepProcesses": keep_processes}
        how = {"env": dict(env or {}), "cwd": cwd, "user": user, "timeout": timeout}
        options = seal | how | {"maxOutput": max_output, "mergeOutput": merge_output}
        return await grade(
            self._connection, self.reference, command, files or {}, protect, options, on_output
        )

    @blocking
    async def history(self) -> History:
        """List the commands that ran in it. That still works for a while after its removal."""
        return History.parse(await self._call("GET", "/sandbox/history"))

    @blocking
    async def egress(self) -> list[EgressEntry]:
        """List the names that it looked up and its connections, oldest first. It lasts as `history` does."""
        return [*map(EgressEntry.of, (await self._call("GET", "/sandbox/egress"))["entries"])]

    def logs(self, *, follow: bool = False) -> Iterator[LogLine]:
        """Yield what happened to it, and its console. With `follow`, go on until it is removed."""
        with closing(self._open_logs(follow)) as log:
            yield from iter(log.read, None)

    @blocking
    async def _open_logs(self, follow: bool) -> LogReader:
        query: Query = {"sandbox": self.reference, "follow": follow}
        return LogReader(await self._connection.astream("GET", "/sandbox/logs", query))

    @blocking
    async def fork(
        self,
        count: int = 1,
        *,
        timeout: int | None = None,
        partial: bool = False,
        labels: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> "Sandboxes":
        """Start copies, with this one's files and processes. `labels` and `env` join this one's.

        If any fails, ForkFailed is raised and the others are removed. With `partial` they stay, in `started`.
        """
        added = _given(metadata=dict(labels or {}), envVars=dict(env or {}))
        results = await self._call("POST", "/sandbox/fork", {"count": count, "timeout": timeout} | added)
        children = Sandboxes(Sandbox(self._connection, one["sandbox"]) for one in results if "sandbox" in one)
        if children:
            self._connection.read_positions.inherit(
                children[0].info.forked_from, [one.id for one in children]
            )
        if errors := [error_of(one["error"]) for one in results if "error" in one]:
            failure = ForkFailed(children, errors)
            if not partial:
                await awaitable(children.__exit__)()
                children.clear()
            raise failure
        return children

    @blocking
    async def remove(self) -> None:
        await self._call("DELETE", "/sandbox")


def _given(**fields: object) -> Json:
    """An older node refuses a field that it does not know, even an empty one."""
    return {name: value for name, value in fields.items() if value}


@blocking
async def changes_between(connection: Connection, old: str, new: str) -> list[Change]:
    changes = await connection.aoperate("/diff", {"old": old, "new": new}, None)
    return [Change(**change) for change in changes]


class Sandboxes(list[Sandbox]):
    """As a context manager it removes, at the end, those that are still in the list."""

    def __enter__(self) -> Self:
        return self

    @blocking
    async def __exit__(self, *_: object) -> None:
        async with AsyncExitStack() as stack:
            for sandbox in self:
                stack.push_async_callback(awaitable(sandbox.__exit__))


class ForkFailed(AenvError):
    def __init__(self, started: Sandboxes, errors: list[AenvError]) -> None:
        total = len(started) + len(errors)
        super().__init__(f"{len(errors)} of {total} forks did not start: {errors[0]}", hint=errors[0].hint)
        self.started = started
        self.errors = errors
