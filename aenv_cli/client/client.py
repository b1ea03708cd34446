"""The entry to the Python API."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, Self

from aenv_cli.client.access import absolute_source, lend
from aenv_cli.client.connection import Connection
from aenv_cli.client.models import Json, Progress, Pushed, SandboxInfo, Snapshot, State, reference_of
from aenv_cli.client.sandbox import Sandbox
from aenv_cli.config import Home, Settings
from aenv_cli.credentials import Credentials


class Client:
    """Talks to `url`, else to the server of AENV_URL or `aenv auth`, else to the home's own node.

    That node is started on first use, and `url=""` always chooses it. Threads may share a client.
    """

    def __init__(
        self, url: str | None = None, *, api_key: str | None = None, home: str | PathLike[str] | None = None
    ) -> None:
        place = Home.from_env() if home is None else Home.at(Path(home))
        settings, saved = Settings.load(place), Credentials.load(place)
        if url is None:
            url = settings.url or saved.url
        if api_key is None:
            # A saved key goes to its own server only.
            api_key = settings.api_key or (saved.api_key if url.rstrip("/") == saved.url else "")
        self.connection = Connection(place, settings, url, api_key)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.connection.close()

    def status(self) -> Json:
        """Return the node's version and how many sandboxes it has."""
        status: Json = self.connection.call("GET", "/node")
        return status

    def start(
        self,
        target: Snapshot | str = "",
        *,
        name: str = "",
        timeout: int = 300,
        on_timeout: Literal["pause", "kill"] = "pause",
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        cpus: int = 0,
        memory_mb: int = 0,
        disk_mb: int = 0,
        init: str = "",
        cold: bool = False,
        secure: bool = False,
        internet: bool = True,
        allow: Sequence[str] = (),
        deny: Sequence[str] = (),
        progress: Progress | None = None,
    ) -> Sandbox:
        """Start from a template, a snapshot or an image, which is pulled if it is absent."""
        target = absolute_source(reference_of(target))
        body = {
            "target": target,
            "name": name,
            "timeout": timeout,
            "onTimeout": on_timeout,
            "envVars": dict(env or {}),
            "metadata": dict(labels or {}),
            **_size(cpus, memory_mb, disk_mb, init),
            "cold": cold,
            "secure": secure,
            "internet": internet,
            "allowOut": list(allow),
            "denyOut": list(deny),
            "access": lend(self.connection, target),
        }
        return Sandbox(self.connection, self.connection.operate("/sandboxes", None, body, progress))

    def sandbox(self, reference: str) -> Sandbox:
        """Return a handle by name, ID or prefix. The node is not asked until the handle is used."""
        return Sandbox(self.connection, reference)

    def sandboxes(
        self, *, state: State | None = None, labels: Mapping[str, str | None] | None = None
    ) -> list[SandboxInfo]:
        """List them, newest first. A label whose value is None matches any value."""
        wanted = [key if value is None else f"{key}={value}" for key, value in (labels or {}).items()]
        rows = self.connection.call("GET", "/sandboxes", {"state": state, "label": wanted})
        return [SandboxInfo.parse(row) for row in rows]

    def pull(
        self,
        source: str,
        *,
        name: str = "",
        cpus: int = 0,
        memory_mb: int = 0,
        disk_mb: int = 0,
        init: str = "",
        start_cmd: str = "",
        ready_cmd: str = "",
        probe: int = 0,
        timeout: int = 600,
        eager: bool = False,
        progress: Progress | None = None,
    ) -> Snapshot:
        """Make a template of an image, or fetch a pushed snapshot."""
        body = {
            "source": absolute_source(source),
            "name": name,
            **_size(cpus, memory_mb, disk_mb, init),
            "startCmd": start_cmd,
            "readyCmd": ready_cmd,
            "probe": probe,
            "timeout": timeout,
            "eager": eager,
            "access": lend(self.connection, source),
        }
        return Snapshot.parse(self.connection.operate("/snapshots/pull", None, body, progress))

    def push(self, snapshot: Snapshot | str, destination: str, *, progress: Progress | None = None) -> Pushed:
        """Send a snapshot to a store, or its disk to a registry."""
        body = {"destination": destination, "access": lend(self.connection, destination)}
        sent = self.connection.operate("/snapshot/push", {"snapshot": reference_of(snapshot)}, body, progress)
        return Pushed(sent["layersUploaded"], sent["layersSkipped"], sent["bytesUploaded"])

    def snapshot(self, reference: str) -> Snapshot:
        """Find a snapshot or a template by name, ID or prefix."""
        return Snapshot.parse(self.connection.call("GET", "/snapshot", {"snapshot": reference}))

    def snapshots(self, kind: Literal["template", "snapshot"] | None = None) -> list[Snapshot]:
        """List snapshots and templates, newest first."""
        return [Snapshot.parse(row) for row in self.connection.call("GET", "/snapshots", {"kind": kind})]

    def remove_snapshot(self, snapshot: Snapshot | str) -> None:
        """Remove a snapshot or a template. Sandboxes that came from it are not affected."""
        self.connection.call("DELETE", "/snapshot", {"snapshot": reference_of(snapshot)})


def _size(cpus: int, memory_mb: int, disk_mb: int, init: str) -> Json:
    return {"cpuCount": cpus, "memoryMB": memory_mb, "diskSizeMB": disk_mb, "init": init}
