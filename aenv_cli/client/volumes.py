"""Volumes, which outlive sandboxes, and the mounts that a sandbox starts with."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime
from os import PathLike
from typing import Literal, NamedTuple, Self

from aenv_cli.client.access import absolute_source, lend
from aenv_cli.client.connection import Connection
from aenv_cli.client.driver import blocking
from aenv_cli.client.experiments import Selector, has_labels
from aenv_cli.client.models import Json, Progress, Pushed
from aenv_cli.errors import InvalidInput

Mode = Literal["exclusive", "ro"]
_SPELLINGS = "write /PATH=VOLUME, VOLUME:/PATH or ./FOLDER:/PATH, and for one that is only read add :ro"


@dataclass(frozen=True)
class Volume:
    id: str
    name: str
    kind: Literal["block", "folder"]
    # Both are None for a shared folder.
    mode: Mode | None
    size_mb: int | None
    created_at: datetime
    labels: Mapping[str, str]
    # The IDs of those that mount it, stopped ones too.
    sandboxes: tuple[str, ...]
    # Of a copy that the node has made: the sandbox that it was for, and when it goes if nothing mounts it.
    made_for: str
    expires_at: datetime | None
    raw: Json = field(repr=False, compare=False)

    @classmethod
    def parse(cls, raw: Json) -> Self:
        return cls(
            id=raw["volumeID"],
            name=raw["name"],
            kind=raw["kind"],
            mode=raw.get("mode"),
            size_mb=raw.get("sizeMB"),
            created_at=datetime.fromisoformat(raw["createdAt"]),
            labels=raw["labels"],
            sandboxes=tuple(raw["sandboxes"]),
            made_for=raw.get("madeFor", ""),
            expires_at=datetime.fromisoformat(raw["expiresAt"]) if "expiresAt" in raw else None,
            raw=raw,
        )


class Mount(NamedTuple):
    """A volume, or a folder of the node's host, at a path of a sandbox."""

    path: str
    volume: Volume | str = ""
    host_path: str | PathLike[str] = ""
    read_only: bool = False
    # The folder within it that is shown, if not all of it.
    sub_path: str = ""
    # Whether an empty volume first gets what the image has at that path, as in Docker.
    seed: bool = False

    @classmethod
    def parse(cls, text: str) -> "Mount":
        """Read the value of `--volume`."""
        if match := re.fullmatch(r"(.+?):(/[^:]*)(?::([^:]+))?", text, re.DOTALL):
            source, path, options = match.groups()
            if "/" in source or source in (".", "..", "~"):
                mount = cls(path, host_path=os.path.expanduser(source))
            else:
                mount = cls(path, source, seed=True)
        elif match := re.fullmatch(r"(/.*?)=([^/:=]+)(?::([^:]+))?", text, re.DOTALL):
            path, source, options = match.groups()
            mount = cls(path, source)
        else:
            raise InvalidInput(f"{text!r} is not a mount", hint=_SPELLINGS)
        for option in options.split(",") if options else ():
            mount = mount._with(option)
        return mount

    def _with(self, option: str) -> "Mount":
        word, _, value = option.partition("=")
        match word.strip().lower(), value:
            case "ro" | "rw" as access, "":
                return self._replace(read_only=access == "ro")
            case "nocopy", "":
                return self._replace(seed=False)
            case "subpath", _ if value:
                return self._replace(sub_path=value)
        raise InvalidInput(
            f"a mount has no option {option!r}", hint="there are ro, rw, nocopy and subpath=DIR"
        )


# Paths with their volumes, or mounts, which may be written as for `--volume`.
Mounts = Mapping[str, Volume | str] | Sequence[Mount | str]


def _reference(volume: Volume | str) -> str:
    return volume if isinstance(volume, str) else volume.id


def mounts_on_the_wire(mounts: Mounts) -> list[Json]:
    if isinstance(mounts, Mapping):
        parsed = [Mount(path, volume) for path, volume in mounts.items()]
    else:
        given = [mounts] if isinstance(mounts, str | Mount) else mounts
        parsed = [Mount.parse(one) if isinstance(one, str) else one for one in given]
    return [
        {
            "path": mount.path,
            "volume": _reference(mount.volume),
            "hostPath": mount.host_path and os.path.abspath(mount.host_path),
            "readOnly": mount.read_only,
            "subPath": mount.sub_path,
            "seed": mount.seed,
        }
        for mount in parsed
    ]


class Volumes:
    """Each is named by its name or its ID."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @blocking
    async def create(
        self,
        name: str,
        *,
        kind: Literal["block", "folder"] = "block",
        mode: Mode = "exclusive",
        size_mb: int = 0,
        image: str = "",
        from_volume: Volume | str = "",
        from_folder: str | PathLike[str] | None = None,
        eager: bool = False,
        labels: Mapping[str, str] | None = None,
        progress: Progress | None = None,
    ) -> Volume:
        """Make an empty volume, or one with the files of an image, of another volume or of a local folder.

        `image` may also be a template, a snapshot, or the URL of a pushed volume. What a store or an
        OverlayBD image holds is read on demand, unless `eager`.
        """
        body: Json = {"name": name, "mode": mode, "sizeMB": size_mb, "labels": dict(labels or {})}
        if from_folder is not None:
            if image or from_volume or kind != "block":
                raise InvalidInput("a local folder can only be the one source of a block volume")
            return Volume.parse(await self._upload(body, from_folder))
        body |= {
            "kind": kind,
            "image": absolute_source(image),
            "fromVolume": _reference(from_volume),
            "eager": eager,
            "access": lend(self._connection, *filter(None, [image])),
        }
        return Volume.parse(await self._connection.aoperate("/volumes", None, body, progress))

    async def _upload(self, new: Json, folder: str | PathLike[str]) -> Json:
        from aenv_cli.client.tars import tar_of

        tar = tar_of(folder)
        await self._connection.acall("GET", "/node")  # A stream cannot be sent again once a node has started.
        frames = await self._connection.astream("POST", "/volumes/files", {"new": json.dumps(new)}, tar)
        with closing(frames):
            await frames.read()
            made: Json = frames.result
        return made

    @blocking
    async def get(self, volume: Volume | str) -> Volume:
        return Volume.parse(await self._connection.acall("GET", "/volume", {"volume": _reference(volume)}))

    @blocking
    async def remove(self, volume: Volume | str) -> None:
        """Remove one that no sandbox mounts. Its copies, and the snapshots that have it, stay whole."""
        await self._connection.acall("DELETE", "/volume", {"volume": _reference(volume)})

    @blocking
    async def prune(self, *, every: bool = False, labels: Selector | None = None) -> list[str]:
        """Remove the forks' copies that nothing mounts, or `every` such volume. Return their names."""
        wanted = [key if value is None else f"{key}={value}" for key, value in (labels or {}).items()]
        body = {"every": every, "labels": wanted}
        return list(await self._connection.acall("POST", "/volumes/prune", None, body))

    @blocking
    async def push(
        self, volume: Volume | str, destination: str, *, progress: Progress | None = None
    ) -> Pushed:
        """Send a block volume to a store or a registry. `create` takes the same URL as its `image`."""
        body = {"destination": destination, "access": lend(self._connection, destination)}
        sent = await self._connection.aoperate("/volume/push", {"volume": _reference(volume)}, body, progress)
        return Pushed(sent["layersUploaded"], sent["layersSkipped"], sent["bytesUploaded"])

    @blocking
    async def list(self, *, labels: Selector | None = None) -> list[Volume]:
        """List them by name. A label whose value is None matches any value."""
        rows = await self._connection.acall("GET", "/volumes")
        return [one for one in map(Volume.parse, rows) if has_labels(one.labels, labels)]
