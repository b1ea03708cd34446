"""What the node does by itself: it relinks the members that it adopts, and wakes those that peers need."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress

from aenv_cli.errors import Conflict, NodeStopping, NotFound
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.records import Sandbox
from aenv_cli.runtime.sandbox.service import Sandboxes
from aenv_cli.runtime.tasks import in_background


class Upkeep:
    """It acts on the records alone, so a later node finishes what a killed one has left."""

    def __init__(self, core: Core, sandboxes: Sandboxes) -> None:
        self._core = core
        self._sandboxes = sandboxes
        self._tasks: dict[tuple[str, str], asyncio.Task[object]] = {}

    def start(self) -> None:
        self._core.records.on_change.add(self._follow)
        for sandbox in self._core.records.with_networks():
            self._follow(sandbox.id, sandbox)

    async def close(self) -> None:
        self._core.records.on_change.remove(self._follow)
        for task in self._tasks.values():
            task.cancel()

    def _follow(self, sandbox_id: str, sandbox: Sandbox | None) -> None:
        if not (sandbox and sandbox.options.networks and sandbox.is_live):
            return
        if (instance := self._core.running.get(sandbox_id)) and not instance.peering.endpoints:
            self._plan("relink", sandbox_id, self._relink)
        group = self._core.members.of(*sandbox.options.network_ids)
        if any(one.state == one.status == "running" for one in group):
            for member in group:
                if member.idle:
                    self._plan("wake", member.id, self._wake)

    def _plan(self, verb: str, sandbox_id: str, work: Callable[[str], Coroutine[None, None, None]]) -> None:
        if (key := (verb, sandbox_id)) not in self._tasks:
            self._tasks[key] = in_background(work(sandbox_id), f"{verb} member {sandbox_id}")
            self._tasks[key].add_done_callback(lambda _: self._tasks.pop(key))

    async def _relink(self, sandbox_id: str) -> None:
        with suppress(NotFound):
            async with self._core.supervisor.locked(sandbox_id) as sandbox:
                if (instance := self._core.running.get(sandbox_id)) and not instance.peering.endpoints:
                    await instance.host.network.update(instance.name, sandbox.options.egress_in_force)
                    await instance.join(self._core.members.peering(sandbox))

    async def _wake(self, sandbox_id: str) -> None:
        with suppress(NotFound, NodeStopping):
            try:
                async with self._sandboxes.guest(sandbox_id):
                    pass
            except Conflict as error:
                if error.cause not in ("paused", "stopped"):  # Its user may have done that meanwhile.
                    raise
