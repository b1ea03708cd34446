"""One context's process. It runs in the guest, on the distribution's Python.

Its standard output and error are pipes that the server reads, so what subprocesses and C code print is
seen too. All else goes over `channel`, as the messages of E2B's protocol, with None after each cell.
"""

import base64
import contextlib
import io
import json
import multiprocessing
import os
import random
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}


def _error(name: str, value: str, traceback: str = "") -> dict[str, Any]:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def _result(bundle: dict[str, Any], *, main: bool) -> dict[str, Any]:
    result: dict[str, Any] = {"type": "result", "is_main_result": main}
    for media_type, content in bundle.items():
        value = base64.b64encode(content).decode() if isinstance(content, bytes) else content
        if media_type in _FORMATS:
            result[_FORMATS[media_type]] = value
        else:
            result.setdefault("extra", {})[media_type] = value
    return result


def _structured(value: object) -> dict[str, Any]:
    """Give lists and dictionaries as `json`, and a pandas table as `data`."""
    pandas = sys.modules.get("pandas")
    with contextlib.suppress(TypeError, ValueError):
        if pandas and isinstance(value, pandas.DataFrame):
            columns = {str(name): column.tolist() for name, column in value.items()}
            return {"data": json.loads(json.dumps(columns, default=str), parse_constant=lambda _: None)}
        if isinstance(value, list | dict):
            return {"json": json.loads(json.dumps(value, allow_nan=False))}
    return {}


class Python:
    def __init__(self, channel: Connection) -> None:
        def send(message: dict[str, Any]) -> None:
            _flush()
            channel.send(json.dumps(message, default=str))

        class Hook(DisplayHook):
            def write_output_prompt(self) -> None:
                """There is no terminal to write "Out[1]:" on."""

            def compute_format_data(self, result: object) -> Any:
                self.structured = _structured(result)
                return super().compute_format_data(result)

            def write_format_data(self, format_dict: dict[str, Any], md_dict: object = None) -> None:
                send(self.structured | _result(format_dict, main=True))

        class Publisher(DisplayPublisher):
            def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
                send(_result(data, main=False))

            def clear_output(self, wait: bool = False) -> None:
                """What was sent cannot be taken back."""

        class Shell(InteractiveShell):
            def enable_gui(self, gui: object = None) -> None:
                """Figures are sent as pictures, which takes no event loop."""

            def _showtraceback(self, kind: type, error: object, lines: list[str]) -> None:
                send(_error(kind.__name__, str(error), "\n".join(lines)))

            def show_usage_error(self, error: Exception) -> None:
                send(_error("UsageError", str(error)))

        os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
        config = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"colors": "NoColor"}})
        self._shell = Shell.instance(config=config, displayhook_class=Hook, display_pub_class=Publisher)
        # The other modes read and highlight the source of every frame, which takes seconds.
        self._shell.InteractiveTB.set_mode("Plain")
        self._shell.run_cell("pass", silent=True)
        self._has_run = False

    def run(self, code: str, variables: dict[str, str]) -> None:
        if not self._has_run:
            random.seed()  # Else every sandbox of the template would draw the same numbers.
            self._has_run = True
        with _environment(variables), _interruptible():
            self._shell.run_cell(code, store_history=True)


class Bash:
    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        (code_in, code_out), (status_in, status_out) = os.pipe(), os.pipe()
        evaluate = f'eval "$_cell" {code_in}<&- {status_out}>&-; echo $? >&{status_out}'
        loop = f"trap : INT; while IFS= read -r -d '' -u {code_in} _cell; do {evaluate}; done"
        self._process = subprocess.Popen(["bash", "-c", loop], pass_fds=(code_in, status_out))
        os.close(code_in)
        os.close(status_out)
        self._code, self._statuses = open(code_out, "w"), open(status_in)  # noqa: SIM115

    def run(self, code: str, variables: dict[str, str]) -> None:
        settings = "".join(
            f"{name}={shlex.quote(value)} " for name, value in variables.items() if name.isidentifier()
        )
        self._code.write(f"{settings}eval {shlex.quote(code.replace(chr(0), ''))}\0")
        self._code.flush()
        if not (status := self._statuses.readline().strip()):
            sys.exit(self._process.wait())
        if status != "0":
            self._channel.send(json.dumps(_error("ExitStatus", status)))


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _ignore_interrupts() -> None:
    signal.signal(signal.SIGINT, lambda *_: None)  # Unlike SIG_IGN, children do not inherit it.


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        _ignore_interrupts()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError):  # A cell may have closed or replaced it.
            stream.flush()


def serve(language: str, cwd: str, channel: Connection, stdout: Connection, stderr: Connection) -> None:
    os.setsid()
    _ignore_interrupts()
    os.chdir(cwd)
    sys.path[0] = ""
    multiprocessing.set_start_method("fork", force=True)
    for number, pipe in enumerate((stdout, stderr), 1):
        os.dup2(pipe.fileno(), number)
        pipe.close()
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(line_buffering=True, errors="backslashreplace")
    sandbox_variables = None
    # Bash starts with the first cell, which brings the variables of the sandbox.
    kernel: Python | Bash | None = Python(channel) if language == "python" else None
    while True:
        channel.send(None)
        code, variables, for_sandbox = channel.recv()
        if for_sandbox != sandbox_variables:
            os.environ.update(sandbox_variables := for_sandbox)
        kernel = kernel or Bash(channel)
        kernel.run(code, variables)
        _flush()
