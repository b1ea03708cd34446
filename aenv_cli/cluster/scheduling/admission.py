"""What this node checks before it puts a machine under a sandbox, and the load that it reports."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import psutil

from aenv_cli.cluster.membership.fence import Fence
from aenv_cli.cluster.membership.lease import NodeLease
from aenv_cli.cluster.ownership.index import SandboxIndex
from aenv_cli.cluster.scheduling.placement import Load
from aenv_cli.cluster.store.roots import Roots
from aenv_cli.errors import AenvError, Busy
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.records import Sandbox, Snapshot
from aenv_cli.runtime.sandbox.memory import MEMORY_AT_START, available_memory

_IDLE_SECONDS = 5


class Admission:
    def __init__(self, core: Core, fence: Fence, lease: NodeLease, index: SandboxIndex, roots: Roots) -> None:
        self._core = core
        self._fence = fence
        self._lease = lease
        self._index = index
        self._roots = roots
        self._memory = psutil.virtual_memory().total
        self.launching: set[str] = set()
        self._started_from: set[str] = set()

    @property
    def _count(self) -> int:
        return len(self._core.running.keys() | self.launching)

    @property
    def room(self) -> int:
        """How many more sandboxes this node takes."""
        if self._lease.member.cordoned:
            return 0
        core = self._core
        room = (available_memory() - (core.settings.memory_reserve_mb << 20)) // MEMORY_AT_START
        if room <= 0:  # A start then pauses idle sandboxes first.
            room = any(core.activity.unused_for(one) > _IDLE_SECONDS for one in core.running)
        limit = core.settings.max_sandboxes
        return max(0, min(room, limit - self._count) if limit else room)

    def load(self, snapshot_id: str) -> Load:
        self._fence.check()
        if self._lease.member.cordoned:
            raise Busy(f"node {self._core.node_id} is cordoned")
        snapshot, cpus = self._core.catalog.snapshots.get(snapshot_id), os.cpu_count() or 1
        layers = snapshot.manifest.layers if snapshot else ()
        return Load(
            sandboxes=self._count,
            room=self.room,
            cpus=cpus,
            cpu_share=min(2.0, os.getloadavg()[0] / cpus),
            memory_share=1 - available_memory() / self._memory,
            has_snapshot=snapshot_id in self._started_from
            or (bool(layers) and all(map(self._core.layers.is_local, layers))),
        )

    async def reserve_name(self, sandbox: Sandbox) -> None:
        await self._index.reserve_name(sandbox, self._lease.id)

    @asynccontextmanager
    async def admit(self, sandbox: Sandbox, snapshot: Snapshot) -> AsyncIterator[None]:
        core, limit = self._core, self._core.settings.max_sandboxes
        self._fence.check()
        if limit and self._count >= limit and sandbox.id not in core.running:
            raise Busy(f"node {core.node_id} runs its limit of {limit} sandboxes", hint="try again later")
        needs_name = bool(sandbox.options.name) and not core.records.get(sandbox.id)
        self.launching.add(sandbox.id)
        try:
            if needs_name:
                await self.reserve_name(sandbox)
            await self._roots.cover(snapshot)
            self._fence.check()
            yield
            if snapshot.kind != "internal":
                self._started_from.add(sandbox.template_id)
        except BaseException:
            if needs_name and not core.records.get(sandbox.id):
                with suppress(AenvError):  # Else it goes with the node's lease.
                    await self._index.release_name(sandbox)
            raise
        finally:
            self.launching.discard(sandbox.id)
