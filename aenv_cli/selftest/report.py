"""What a self-test found, in a form that is safe to publish."""

import os
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import psutil

from aenv_cli import __version__
from aenv_cli.architectures import HOST
from aenv_cli.config import Home, Settings
from aenv_cli.errors import AenvError
from aenv_cli.runtime.maintenance.doctor import Finding
from aenv_cli.runtime.vmm import host
from aenv_cli.runtime.vmm.console import read_log

_LOG_BYTES, _LOG_LINES = 8192, 20


@dataclass
class Step:
    name: str
    # Of the verb alone, without the check after it. None if the verb did not finish.
    milliseconds: float | None = None


class Report:
    def __init__(self, settings: Settings, findings: Sequence[Finding], say: Callable[[str], None]) -> None:
        self.settings = settings
        self.passed = False
        self._findings = findings
        self._say = say
        self._steps: list[Step] = []
        self._failure = "it was interrupted"
        self._logs: dict[str, list[str]] = {}

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        self._say(f"Testing: {name}")
        self._steps.append(step := Step(name))
        start = time.perf_counter()
        yield
        step.milliseconds = round((time.perf_counter() - start) * 1000, 1)

    def fail(self, error: AenvError | OSError) -> None:
        hint = error.hint if isinstance(error, AenvError) else None
        self._failure = f"{error} ({hint})" if hint else str(error)

    def keep_logs(self, home: Home) -> None:
        for path in sorted([*home.logs.glob("*.log"), *home.run.glob("machines/*/*.log")]):
            if lines := read_log(path, _LOG_BYTES).decode(errors="replace").splitlines():
                self._logs[str(path.relative_to(home.root))] = lines[-_LOG_LINES:]

    def as_json(self) -> dict[str, Any]:
        where = "before its first step: "
        if self._steps:
            last = self._steps[-1]
            where = f"{'in' if last.milliseconds is None else 'after'} `{last.name}`: "
        report: dict[str, Any] = _without_private_words(
            {
                "passed": self.passed,
                "failure": None if self.passed else where + self._failure,
                "host": _host(),
                "settings": _changed_settings(self.settings),
                "findings": [asdict(finding) for finding in self._findings],
                "steps": [asdict(step) for step in self._steps],
                "logs": self._logs,
            }
        )
        return report


def _host() -> dict[str, str]:
    system, user = "Linux", "without root" if os.geteuid() else "as root"
    with suppress(OSError):
        system = platform.freedesktop_os_release()["PRETTY_NAME"]
    return {
        "aenv": f"{__version__} on Python {platform.python_version()}, {user}",
        "system": f"{system}, kernel {platform.release()}",
        "cpu": f"{os.cpu_count()} x {host.cpu_info().get('model name', HOST)} ({host.cpu_identity()})",
        "memory": f"{psutil.virtual_memory().total / (1 << 30):.1f} GiB",
    }


def _changed_settings(settings: Settings) -> dict[str, object]:
    """Numbers, switches and choices are shown. Free text may be a key, a password or a private address."""
    return {
        item.name: "(set)" if item.type is str or isinstance(value, tuple) else value
        for item in fields(settings)
        if (value := getattr(settings, item.name)) != item.default
    }


def _without_private_words(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_private_words(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_private_words(item) for item in value]
    if isinstance(value, str):
        value = re.sub(r"(?<=://)[^/\s]*@", "", value)
        return re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}/", "~/", value)
    return value
