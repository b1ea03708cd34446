"""Taking a dead node's sandboxes over, from their last durable snapshots."""

import asyncio
import logging
from dataclasses import replace

from aenv_cli.cluster.membership.members import Members, MemberState
from aenv_cli.cluster.ownership.index import Found, SandboxIndex
from aenv_cli.cluster.peers import Peers
from aenv_cli.cluster.scheduling.migration import TAKE_SECONDS, Take
from aenv_cli.cluster.scheduling.placement import Need, Placement, favourites
from aenv_cli.cluster.work_queue import WorkQueue
from aenv_cli.errors import Busy
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.records import Sandbox

log = logging.getLogger(__name__)

_AT_ONCE = 16


def was_meant_to_run(sandbox: Sandbox) -> bool:
    # One that is idle with no idle time of its own may have been in the middle of a move.
    return sandbox.state == "running" or (sandbox.idle and not sandbox.options.idle_pause)


class Failover:
    """One node, which the dead one's ID picks, does this. If two do, the conditions on each write decide."""

    def __init__(
        self, node_id: str, members: Members, index: SandboxIndex, placement: Placement, peers: Peers
    ) -> None:
        self._node_id = node_id
        self._members = members
        self._index = index
        self._placement = placement
        self._peers = peers
        self._turns = asyncio.Semaphore(_AT_ONCE)
        # The revision of each dead node's record for which the work is done.
        self._done: dict[str, int] = {}
        self._queue = WorkQueue("take over from node", self._take_over, patience=60)

    def look(self) -> None:
        for node, state in self._members.states.items():
            is_due = state.is_dead and self._done.get(node) != state.revision and node not in self._queue.keys
            if is_due and [one.id for one in favourites(node, self._members.alive)] == [self._node_id]:
                self._queue.plan(node)

    async def _take_over(self, node: str) -> None:
        state = self._members.states.get(node)
        if not state or not state.is_dead:
            return
        owned = [found for found in await self._index.owned_by(node) if not found.entry.lost]
        results = await asyncio.gather(
            *(self._rescue(found, state) for found in owned), return_exceptions=True
        )
        for failure in filter(None, results):
            raise failure
        self._done[node] = state.revision

    async def _rescue(self, found: Found, state: MemberState) -> None:
        sandbox, saved = found.entry.sandbox, found.entry.saved
        async with self._turns:
            if saved is None or sandbox.options.folders_node:
                lost = found.entry.model_copy(update={"lost": True})
                conditions = self._members.is_still_absent(state.member.id, state.revision)
                if not await self._index.write(found, lost, only_if=conditions):
                    raise Busy(f"sandbox {found.id} has changed")
                log.error("lost with node %s", state.member.id, extra={"sandbox": found.id})
                return
            wake = was_meant_to_run(sandbox)
            need = Need(sandbox.template_id, saved.platform, needs_room=wake, architecture=saved.architecture)
            try:
                member = await self._placement.choose(need)
            except Busy:  # It then stays idle until there is room.
                member = await self._placement.choose(replace(need, needs_room=False))
            with self._placement.sending(member):
                take = Take(sandbox_id=found.id, revision=found.revision, dead_at=state.revision, wake=wake)
                await self._peers.call(member, "take", take, Record, TAKE_SECONDS)

    async def close(self) -> None:
        await self._queue.close()
