"""Verifying a home's catalog and layers, and fetching again what a store has."""

import asyncio
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal

from aenv_cli.errors import AenvError, CorruptData, NotFound, RemoteError
from aenv_cli.overlaybd import Chain, Layer
from aenv_cli.overlaybd.lsmt import MAX_VIRTUAL_SIZE
from aenv_cli.registry.checksums import has_changed
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.manifest import LayerChain, Record
from aenv_cli.registry.progress import Progress, Step
from aenv_cli.registry.stores import download_layer
from aenv_cli.runtime.catalog.audit import audit
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.storage import open_chain
from aenv_cli.runtime.tasks import in_thread, step
from aenv_cli.runtime.volumes import FolderVolumes

# An unreachable layer may well be whole: its store did not answer, or refused us.
Outcome = Literal["repaired", "lost", "unreachable"]
_PARALLEL_LAYERS = 8


class Problem(Record):
    outcome: Outcome
    subject: str
    detail: str
    # What cannot start without it, by name where it has one.
    snapshots: tuple[str, ...] = ()
    sandboxes: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()


class Report(Record):
    snapshots: int
    layers: int
    problems: tuple[Problem, ...]


class Fsck:
    def __init__(self, core: Core, folders: FolderVolumes) -> None:
        self._core = core
        self._folders = folders

    async def run(self, *, deep: bool = False) -> Report:
        """`deep` reads every byte, and compares each local layer with its checksum and its stored copy."""
        with suppress(AenvError):  # What was removed a moment ago is then gone, and not reported.
            await self._core.durability.flush()
        with step("check the home"):
            found = await asyncio.to_thread(audit, self._core.home.catalog)
            problems = [Problem(outcome="lost", subject="catalog", detail=fault) for fault in found.faults]
            problems += await _LayerCheck(self._core, deep).run(found.layers)
            problems += [
                Problem(outcome="lost", subject=f"volume {volume.label}", detail="its folder is missing")
                for volume in await self._folders.missing()
            ]
        return Report(snapshots=found.snapshots, layers=len(found.layers), problems=tuple(problems))


class _LayerCheck:
    def __init__(self, core: Core, deep: bool) -> None:
        self._core = core
        self._layers = core.layers
        self._deep = deep
        self._silent_stores: dict[str, RemoteError] = {}

    async def run(self, layers: list[str]) -> list[Problem]:
        problems = []
        waiting = iter(layers)

        async def work() -> None:
            for layer in waiting:
                with self._layers.lease() as lease:
                    lease.hold(layer)
                    if self._core.catalog.chains.has(layer) and (one := await self._check(layer)):
                        problems.append(one)

        await asyncio.gather(*(work() for _ in range(_PARALLEL_LAYERS)))
        return sorted(problems, key=lambda problem: problem.subject)

    async def _check(self, layer: str) -> Problem | None:
        try:
            damage = await in_thread(partial(self._examine, layer))
            if damage is None:
                return None
            if not self._layers.copies(layer):
                return self._problem("lost", layer, damage)
            await self._fetch_again(layer)
            return self._problem("repaired", layer, f"fetched again: {damage}")
        except RemoteError as error:
            return self._problem("unreachable", layer, error.message)
        except (CorruptData, NotFound) as error:
            return self._problem("lost", layer, error.message)

    def _examine(self, layer: str, report: Progress) -> str | None:
        """Return what is wrong with the local file. What is wrong with the only other copy is raised."""
        path, has_copy = self._layers.path(layer), bool(self._layers.copies(layer))
        if not path.exists():
            if not has_copy:
                return "its file is missing"
            with self._remote_chain(layer) as remote:
                self._read(remote, report)
            return None
        try:
            local = Layer.open(path)
        except (CorruptData, OSError) as error:
            return str(error)
        with local:
            chain = Chain([local], MAX_VIRTUAL_SIZE)
            try:
                self._read(chain, report)
                if self._deep and has_changed(path, partial(report, Step("layers", "reading"))):
                    return "its data differs from its checksum"
            except (CorruptData, OSError) as error:
                return str(error)
            if self._deep and has_copy and self._differs_from_copy(layer, chain, report):
                return "its data differs from the copy in its store"
        return None

    def _read(self, chain: Chain, report: Progress) -> None:
        for _ in chain.pieces() if self._deep else ():
            report(Step("layers", "reading"))  # Where a cancellation takes effect.

    def _differs_from_copy(self, layer: str, local: Chain, report: Progress) -> bool:
        try:
            with self._remote_chain(layer) as remote:
                for one, other in ((remote, local), (local, remote)):
                    for offset, data in one.pieces():
                        report(Step("layers", "comparing"))
                        if other.read_at(offset, len(data)) != data.tobytes():
                            return True
        except AenvError:  # A copy that is gone or away takes nothing from the local file.
            return False
        return False

    @contextmanager
    def _copies_alone(self, layer: str) -> Iterator[LayerStore]:
        """Yield a scratch folder of layers that knows this layer's remote copies, and not its local file."""
        with tempfile.TemporaryDirectory(prefix=".fsck-", dir=self._layers.root) as folder:
            scratch = LayerStore(Path(folder))
            for copy in reversed(self._layers.copies(layer)):
                scratch.add_copy(layer, copy)
            yield scratch

    @contextmanager
    def _remote_chain(self, layer: str) -> Iterator[Chain]:
        locations = [copy.location for copy in self._layers.copies(layer)]
        if all(location in self._silent_stores for location in locations):  # It is waited for only once.
            raise self._silent_stores[locations[0]]
        alone = LayerChain(size=MAX_VIRTUAL_SIZE, layers=(layer,))
        try:
            with (
                self._copies_alone(layer) as scratch,
                open_chain(alone, layers_dir=scratch.root, remotes_dir=self._core.home.remotes) as chain,
            ):
                yield chain
        except RemoteError as error:
            self._silent_stores.update(dict.fromkeys(locations, error))
            raise

    async def _fetch_again(self, layer: str) -> None:
        path, supervisor = self._layers.path(layer), self._core.supervisor
        with self._copies_alone(layer) as scratch, scratch.lease() as lease:
            fetch = partial(download_layer, layer, lease, remotes=self._core.transfers.remotes)
            await in_thread(lambda report: fetch(progress=report))
            path.unlink(missing_ok=True)
            if supervisor.was_in_use:  # The storage process lets go of the damaged file once it sees it gone.
                await (await supervisor.services()).storage.prune_cache()
            scratch.path(layer).replace(path)

    def _problem(self, outcome: Outcome, layer: str, detail: str) -> Problem:
        catalog = self._core.catalog
        users = catalog.chains.users(layer)
        if outcome == "lost":
            cached = [one.id for one in map(catalog.snapshots.get, users) if one and one.kind == "cached"]
            for snapshot_id in cached:
                self._core.snapshots.discard(snapshot_id)
            if len(cached) == len(users) and not any(map(catalog.sandboxes.based_on, users)):
                outcome, detail = "repaired", f"dropped, to be made again: {detail}"
        visible = [one for one in map(catalog.snapshots.find, users) if one]
        sandboxes = [sandbox for user in users for sandbox in catalog.sandboxes.based_on(user)]
        return Problem(
            outcome=outcome,
            subject=f"layer {layer}",
            detail=detail,
            snapshots=tuple(sorted(snapshot.label for snapshot in visible)),
            sandboxes=tuple(sorted({sandbox.options.name or sandbox.id for sandbox in sandboxes})),
            volumes=tuple(sorted(one.label for user in users for one in catalog.volumes.based_on(user))),
        )
