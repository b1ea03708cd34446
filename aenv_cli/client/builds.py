"""Building templates. A build runs in the node, and goes on if its caller goes away."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypedDict, Unpack

from aenv_cli.client.access import absolute_source, lend
from aenv_cli.client.connection import Connection
from aenv_cli.client.models import Json, Snapshot

_CHUNK_BYTES = 1 << 20
_WIRE_NAMES = {
    "cpus": "cpuCount",
    "memory_mb": "memoryMB",
    "disk_mb": "diskSizeMB",
    "start_cmd": "startCmd",
    "ready_cmd": "readyCmd",
}


class Build(NamedTuple):
    id: str
    name: str


class Boot(TypedDict, total=False):
    """A template's size and its services, as for `Client.pull`."""

    cpus: int
    memory_mb: int
    disk_mb: int
    init: str
    start_cmd: str
    ready_cmd: str
    probe: int
    timeout: int


def _on_the_wire(boot: Boot) -> Json:
    return {_WIRE_NAMES.get(name, name): value for name, value in boot.items()}


class Builds:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def start(
        self,
        path: str | PathLike[str],
        names: str | Sequence[str],
        *,
        dockerfile: str | PathLike[str] | None = None,
        arguments: Mapping[str, str] | None = None,
        target: str = "",
        image: str = "",
        no_cache: bool = False,
        **boot: Unpack[Boot],
    ) -> Build:
        """Send a Dockerfile and the files that it copies. `path` is their folder, or the Dockerfile."""
        from aenv_cli.client.context import BuildContext

        context = BuildContext.find(Path(path), None if dockerfile is None else Path(dockerfile))
        with context.packed() as (key, tar):
            if key and not self._connection.call("GET", "/builds/context", {"key": key})["present"]:
                chunks = iter(partial(tar.read, _CHUNK_BYTES), b"")
                self._connection.call("PUT", "/builds/context", {"key": key}, chunks)
        body = {
            "dockerfile": context.text,
            "names": [names] if isinstance(names, str) else list(names),
            "context": key,
            "arguments": dict(arguments or {}),
            "target": target,
            "image": absolute_source(image),
            "noCache": no_cache,
            **_on_the_wire(boot),
            "access": lend(self._connection, *filter(None, [image]), *context.images(arguments or {})),
        }
        return self._submit("/builds", body)

    def start_pull(self, source: str, *, name: str = "", eager: bool = False, **boot: Unpack[Boot]) -> Build:
        """Do what `Client.pull` does, in the background."""
        access = lend(self._connection, source)
        body = {"source": absolute_source(source), "name": name, "eager": eager, "access": access}
        return self._submit("/builds/pull", body | _on_the_wire(boot))

    def _submit(self, route: str, body: Json) -> Build:
        started = self._connection.call("POST", route, None, body)
        return Build(started["buildID"], started["name"])

    def wait(self, build: Build | str, *, on_line: Callable[[str], object] | None = None) -> Snapshot:
        """Follow a build, or a template's last one, to its end. A failed build raises its error."""
        reference = build if isinstance(build, str) else build.id
        with closing(self._connection.stream("GET", "/build/watch", {"template": reference})) as frames:
            for _, payload in frames:
                for line in json.loads(payload):
                    if on_line:
                        on_line(line)
            return Snapshot.parse(frames.result)

    def cancel(self, build: Build) -> None:
        self._connection.call("DELETE", "/build", {"build": build.id})
