"""A new sandbox goes to the node that has its shared folders. The routes report a bad mount."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter, ValidationError

from aenv_cli.errors import AenvError
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Mount
from aenv_cli.server.control.volumes import VolumeMounts, mounts_of
from aenv_cli.server.docker.containers.mount_options import asked_mounts
from aenv_cli.server.docker.containers.request import HostConfig
from aenv_cli.server.native.volumes import NewMount

_OURS = TypeAdapter(list[NewMount])
_E2B = TypeAdapter[VolumeMounts](VolumeMounts)


def _mounts_in(body: dict[str, Any]) -> Iterator[Mount]:
    """Read a request of any of the three protocols."""
    with suppress(ValidationError, AenvError):
        for own in _OURS.validate_python(body.get("mounts", [])):
            yield Mount(**own.model_dump())
        yield from mounts_of(_E2B.validate_python(body.get("volumeMounts") or []))
        for spec in asked_mounts(HostConfig.model_validate(body.get("HostConfig") or {})):
            source = {"host_path" if spec.type == "bind" else "volume": spec.source}
            yield Mount(path=spec.target).but(**source)


async def node_with_folders(node: Node, body: dict[str, Any]) -> str:
    """Return its ID, or "" if the sandbox shares none."""
    mounts = list(_mounts_in(body))
    if any(one.host_path for one in mounts):
        return node.id
    for mount in mounts:
        if mount.volume and (volume := await node.volumes.look_up(mount.volume)) and volume.kind == "folder":
            return volume.node
    return ""
