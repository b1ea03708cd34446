"""Looking at sandboxes and snapshots without changing them: none of these wakes a paused one."""

import asyncio
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from fastapi import Query, Response

from aenv_cli.errors import AenvError, InvalidInput, NotFound
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Event, Sandbox, Snapshot
from aenv_cli.runtime.sandbox.errors import no_sandbox
from aenv_cli.runtime.vmm.console import read_log
from aenv_cli.server.context import NodeDep
from aenv_cli.server.dispatch import (
    SURVEY,
    Dispatch,
    Does,
)
from aenv_cli.server.native.routing import (
    Reference,
    SandboxId,
    describe,
    find_sandbox,
    native_router,
    suggesting,
)
from aenv_cli.server.native.streams import Stream, Streamed
from aenv_cli.server.views import Text, info_of

router = native_router()

_FOLLOW_INTERVAL = 0.25
_MEASURE_SECONDS = 5
# Enough of the console's end to find our place again after its log was cut in half.
_OVERLAP = 512
_CHUNK = 256 << 10


async def _find_either(node: Node, reference: str, *, prefer_sandbox: bool) -> Sandbox | Snapshot:
    sandboxes, snapshots = node.sandboxes, node.snapshots
    reference = await node.steps.resolve(reference)
    sandbox, snapshot = sandboxes.look_up(reference), snapshots.look_up(reference)
    if sandbox and snapshot and not prefer_sandbox:
        raise InvalidInput(
            f"{reference!r} is both sandbox {sandbox.id} and snapshot {snapshot.id}", hint="give the ID"
        )
    if found := sandbox or snapshot:
        return found
    if removal := node.history.removal(reference):
        raise no_sandbox(reference, removal)
    missing = NotFound(f"no sandbox, snapshot or template {reference!r}", hint="`aenv tree` shows them all")
    raise suggesting(missing, reference, [*sandboxes.names(), *snapshots.names()])


@router.get("/inspect")
@Dispatch(by=("reference",), uses_snapshots=True, does=Does.SHOW_SANDBOX)
async def inspect(reference: Reference, node: NodeDep) -> dict[str, object]:
    """All that is known of a sandbox, a snapshot or a template."""
    found = await _find_either(node, reference, prefer_sandbox=True)
    if isinstance(found, Snapshot):
        manifest = found.manifest
        facts = info_of(found).model_dump(mode="json", by_alias=True, exclude_unset=True)
        facts["source"] = found.source
    else:
        manifest = node.snapshots.get(found.snapshot_id).manifest
        facts = describe(node, found).model_dump(mode="json", by_alias=True, exclude_unset=True)
        options = found.options
        facts |= {"envVars": options.env, "timeout": options.timeout, "idlePause": options.idle_pause}
        facts["vmmPid"] = found.machine.pid if found.machine else None
    return facts | {
        "image": manifest.image,
        "imageDigest": manifest.image_digest,
        "config": manifest.config.model_dump(),
        "architecture": manifest.architecture,
        "init": manifest.init,
        "startCmd": manifest.start_cmd,
        "platform": manifest.frozen.platform.model_dump() if manifest.frozen else None,
        "diskLayers": manifest.disk.layers,
        "memoryLayers": manifest.frozen.memory.layers if manifest.frozen else [],
    }


@router.get("/diff")
@Dispatch(by=("new", "old"), uses_snapshots=True)
async def diff(node: NodeDep, new: Reference, old: Reference = "") -> Response:
    """Stream a result that lists each `path` and its `kind` of change. `old` is by default `new`'s parent."""
    before, after = await _sides(node, old, new)

    async def work(_: Stream) -> object:
        return [change.model_dump() for change in await node.diffs.between(before, after)]

    return Streamed(work)


@router.get("/diff/patch")
@Dispatch(by=("new", "old"), uses_snapshots=True)
async def patch(
    node: NodeDep,
    new: Reference,
    old: Reference = "",
    folder: Text = "/",
    exclude: Annotated[list[Text] | None, Query()] = None,
) -> Response:
    """Stream, as data, a patch of `folder` for `git apply`."""
    before, after = await _sides(node, old, new)

    async def work(stream: Stream) -> object:
        with await node.diffs.patch(before, after, folder, exclude or ()) as file:
            while data := await asyncio.to_thread(file.read, _CHUNK):
                await stream.data(data)
        return {}

    return Streamed(work)


async def _sides(node: Node, old: str, new: str) -> tuple[Sandbox | Snapshot, Sandbox | Snapshot]:
    after = await _find_either(node, new, prefer_sandbox=not old)
    return await _find_either(node, old, prefer_sandbox=False) if old else _parent(node, after), after


def _parent(node: Node, state: Sandbox | Snapshot) -> Snapshot:
    if parent := node.snapshots.parent_of(state):
        return parent
    raise InvalidInput(f"{state.id} has no parent here to compare with", hint="name both sides")


@router.get("/sandbox/logs")
async def logs(sandbox: SandboxId, node: NodeDep, follow: bool = False) -> Response:
    """Stream what happened to a sandbox as events, and its running machine's console as data."""

    async def work(stream: Stream) -> object:
        sent: list[Event] = []
        console = _ConsoleTail()
        while node.sandboxes.get(sandbox):
            events = node.sandboxes.events(sandbox)
            for event in events if events != sent else ():
                if event not in sent:
                    await stream.event(event)
            sent = events
            if (path := node.sandboxes.console_log(sandbox)) and (text := console.news(path)):
                await stream.data(text)
            if not follow:
                break
            await asyncio.sleep(_FOLLOW_INTERVAL)
        return {}

    return Streamed(work)


class _ConsoleTail:
    def __init__(self) -> None:
        self._path = Path()
        self._seen = b""

    def news(self, path: Path) -> bytes:
        seen, text = self._seen if path == self._path else b"", read_log(path)
        self._path, self._seen = path, text
        if text.startswith(seen):
            return text[len(seen) :]
        return text.rpartition(seen[-_OVERLAP:])[2]


@router.get("/stats")
@SURVEY
async def stats(
    node: NodeDep, sandbox: Annotated[list[Text] | None, Query()] = None
) -> list[dict[str, object]]:
    """What the named sandboxes use, or all that run. One without a machine, or silent, has no figures."""
    chosen = [find_sandbox(node, one) for one in sandbox or ()]

    async def measure(one: Sandbox) -> dict[str, object]:
        row: dict[str, object] = {"sandboxID": one.id, "name": one.options.name, "cpuCount": one.cpus}
        row["state"] = "idle" if one.idle else one.state
        with suppress(AenvError, TimeoutError):
            async with asyncio.timeout(_MEASURE_SECONDS):
                _, cpu, metrics = await node.metrics.measure(one.id)
            row |= {"cpuUsedPct": cpu, "memUsed": metrics.memory_used, "memTotal": metrics.memory_total}
            row |= {"diskUsed": metrics.disk_used, "diskTotal": metrics.disk_total}
        return row | ({"hostMemory": _private_memory(one.machine.pid)} if one.machine else {})

    return await asyncio.gather(*map(measure, chosen or node.sandboxes.by_start(["running"])))


def _private_memory(pid: int) -> int:
    """What a VMM holds beside the pages that it shares with its snapshot."""
    with suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text()
        return 1024 * sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+)", status, re.MULTILINE)))
    return 0
