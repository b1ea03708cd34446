"""A command that runs in a sandbox."""

import json
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Self

from aenv_cli.client.connection import Connection
from aenv_cli.client.models import Completed, Json, Output
from aenv_cli.errors import AenvError, Conflict
from aenv_cli.frames import Kind

_SIGKILL = 9


class CommandFailed(AenvError):
    def __init__(self, result: Completed) -> None:
        said = (result.stderr or result.stdout).decode(errors="replace").strip().rpartition("\n")[2][:300]
        end = "timed out" if result.timed_out else f"exited with status {result.exit_code}"
        super().__init__(f"the command {end}{': ' if said else ''}{said}", hint="`result` holds its output")
        self.result = result


class Process:
    """Iterate over it for its output. Closing it before its end sends SIGHUP to its process group.

    A command whose output nobody reads blocks, so write to it from another thread than the one that reads.
    """

    def __init__(self, connection: Connection, sandbox: str, request: Json) -> None:
        self._connection = connection
        self._frames = connection.stream("POST", "/sandbox/exec", {"sandbox": sandbox}, request)
        started = json.loads(next(iter(self._frames))[1])
        self._path = f"/commands/{started['commandID']}"
        self._input_failure: Exception | None = None
        self.pid: int = started["pid"]
        self.sandbox_id: str = started["sandboxID"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._frames.close()

    def __iter__(self) -> Iterator[Output]:
        for kind, payload in self._frames:
            yield Output("stderr" if kind == Kind.STDERR else "stdout", payload)

    def wait(self) -> Completed:
        """Wait for the end, and return it with the output that has not been read yet."""
        kept: dict[str, list[bytes]] = {"stdout": [], "stderr": []}
        for stream, data in self:
            kept[stream].append(data)
        if self._input_failure:
            raise self._input_failure
        if (end := self._frames.result) is None:
            raise self._connection.lost("the command's end was not reported")
        return Completed(
            end["status"], b"".join(kept["stdout"]), b"".join(kept["stderr"]), end.get("timedOut", False)
        )

    def write(self, data: bytes | Iterable[bytes], *, close: bool = False) -> None:
        """Send input, and with `close` end it. Raises Conflict once the command takes no more."""
        parts = [data] if isinstance(data, bytes) else data
        self._connection.call("POST", f"{self._path}/input", {"close": close}, parts)

    def feed(self, data: bytes | Iterable[bytes]) -> None:
        """Send all of the input from a thread, and end it. If that fails, the command is killed."""

        def send() -> None:
            try:
                with suppress(Conflict):  # A command need not read its input.
                    self.write(data, close=True)
            except Exception as error:
                self._input_failure = error
                with suppress(AenvError, RuntimeError):  # The client may be closed by now.
                    self.signal(_SIGKILL)

        threading.Thread(target=send, name="aenv-input", daemon=True).start()

    def signal(self, number: int) -> None:
        """Send a signal, by its number on Linux, to the command's process group."""
        with suppress(Conflict):
            self._connection.call("POST", f"{self._path}/signal", None, {"signal": int(number)})

    def resize(self, columns: int, rows: int) -> None:
        with suppress(Conflict):
            self._connection.call("POST", f"{self._path}/size", None, {"columns": columns, "rows": rows})
