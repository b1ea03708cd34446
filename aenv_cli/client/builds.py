"""Building templates. A build runs in the node, and goes on if its caller goes away."""

import json
from base64 import b64encode
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from os import PathLike, fsencode
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict, Unpack

from aenv_cli.client.access import absolute_source, lend
from aenv_cli.client.connection import Connection
from aenv_cli.client.driver import blocking, driver
from aenv_cli.client.models import Json, Snapshot

if TYPE_CHECKING:
    from aenv_cli.client.context import BuildContext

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
    platform: str
    start_cmd: str
    ready_cmd: str
    probe: int
    timeout: int


def _on_the_wire(boot: Boot) -> Json:
    """An older node refuses a field that it does not know, so an empty platform is left out."""
    given = {name: value for name, value in boot.items() if value or name != "platform"}
    return {_WIRE_NAMES.get(name, name): value for name, value in given.items()}


class Builds:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @blocking
    async def start(
        self,
        path: str | PathLike[str],
        names: str | Sequence[str],
        *,
        dockerfile: str | PathLike[str] | None = None,
        arguments: Mapping[str, str] | None = None,
        secrets: Mapping[str, str | bytes] | None = None,
        target: str = "",
        image: str = "",
        no_cache: bool = False,
        **boot: Unpack[Boot],
    ) -> Build:
        """Send a Dockerfile and the files that it copies. `path` is their folder, or the Dockerfile.

        `secrets` are for `RUN --mount=type=secret`, by their IDs. They enter no layer and no log.
        """
        from aenv_cli.client.context import BuildContext

        named = None if dockerfile is None else Path(dockerfile)
        context = await driver().offload(BuildContext.find, Path(path), named)
        body = {
            "dockerfile": context.text,
            "names": [names] if isinstance(names, str) else list(names),
            "secrets": {name: b64encode(fsencode(value)).decode() for name, value in (secrets or {}).items()},
            "arguments": dict(arguments or {}),
            "target": target,
            "image": absolute_source(image),
            "noCache": no_cache,
            **_on_the_wire(boot),
            "access": lend(self._connection, *filter(None, [image]), *context.images(arguments or {})),
        }
        # Only the node knows what a base's ONBUILD triggers copy. It names that in place of starting.
        answer: Json = {"triggerPaths": []}
        while (paths := answer.get("triggerPaths")) is not None:
            sent = {"context": await self._upload(context, paths), "triggerPaths": paths}
            answer = await self._connection.acall("POST", "/builds", None, body | sent)
        return Build(answer["buildID"], answer["name"])

    async def _upload(self, context: "BuildContext", more: Sequence[str]) -> str:
        with ExitStack() as stack:
            key, tar = await driver().offload(lambda: stack.enter_context(context.packed(more)))
            if key and not (await self._connection.acall("GET", "/builds/context", {"key": key}))["present"]:
                chunks = iter(partial(tar.read, _CHUNK_BYTES), b"")
                await self._connection.acall("PUT", "/builds/context", {"key": key}, chunks)
        return key

    @blocking
    async def start_pull(
        self, source: str, *, name: str = "", eager: bool = False, **boot: Unpack[Boot]
    ) -> Build:
        """Do what `Client.pull` does, in the background."""
        access = lend(self._connection, source)
        body = {"source": absolute_source(source), "name": name, "eager": eager, "access": access}
        started = await self._connection.acall("POST", "/builds/pull", None, body | _on_the_wire(boot))
        return Build(started["buildID"], started["name"])

    @blocking
    async def wait(self, build: Build | str, *, on_line: Callable[[str], object] | None = None) -> Snapshot:
        """Follow a build, or a template's last one, to its end. A failed build raises its error."""
        reference = build if isinstance(build, str) else build.id
        frames = await self._connection.astream("GET", "/build/watch", {"template": reference})
        with closing(frames):
            while frame := await frames.read():
                for line in json.loads(frame[1]):
                    if on_line:
                        await driver().offload(on_line, line)
            return Snapshot.parse(frames.result)

    @blocking
    async def cancel(self, build: Build) -> None:
        await self._connection.acall("DELETE", "/build", {"build": build.id})
