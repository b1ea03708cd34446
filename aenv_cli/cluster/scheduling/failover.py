"""Taking a dead node's sandboxes over, from their last durable snapshots."""

import asyncio
import logging
from dataclasses import replace

from aenv_cli.cluster.membership.members import Members, MemberState
from aenv_cli.cluster.ownership.index import Found, SandboxIndex, groups_among
from aenv_cli.cluster.peers import Peers
from aenv_cli.cluster.scheduling.migration import TAKE_SECONDS, Take
from aenv_cli.cluster.scheduling.placement import Need, Placement, favourites
from aenv_cli.cluster.schema import Entry
from aenv_cli.cluster.work_queue import WorkQueue
from aenv_cli.errors import Busy
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.records import Sandbox

log = logging.getLogger(__name__)

_AT_ONCE = 16


def was_meant_to_run(sandbox: Sandbox) -> bool:
    # One that is idle with no idle time of its own may have been in the middle of a move.
    return sandbox.state == "running" or (sandbox.idle and not sandbox.options.idle_pause)


def take_of(group: list[Found], dead_at: int = 0) -> Take:
    """The request for sandboxes that no node is left to hand over."""
    first, *others = (
        Take(sandbox_id=one.id, revision=one.revision, wake=was_meant_to_run(one.entry.sandbox))
        for one in group
    )
    return first.model_copy(update={"dead_at": dead_at, "others": tuple(others)})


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
            *(self._rescue(group, state) for group in groups_among(owned)), return_exceptions=True
        )
        for failure in filter(None, results):
            raise failure
        self._done[node] = state.revision

    async def _rescue(self, group: list[Found], state: MemberState) -> None:
        """A network goes on without a member that has no durable snapshot, but not without its folders."""
        stays = any(one.entry.sandbox.options.folders_node for one in group)
        lost = [one for one in group if stays or not one.entry.saved]
        rescued = [one for one in group if one not in lost]
        async with self._turns:
            if lost:
                await self._mark_lost(lost, state, leaves_networks=bool(rescued))
            if rescued:
                await self._move(rescued, state)

    async def _mark_lost(self, group: list[Found], state: MemberState, *, leaves_networks: bool) -> None:
        def as_lost(entry: Entry) -> Entry:
            sandbox = entry.sandbox
            sandbox = sandbox.but(options=sandbox.options.without_networks()) if leaves_networks else sandbox
            return entry.model_copy(update={"lost": True, "sandbox": sandbox})

        conditions = self._members.is_still_absent(state.member.id, state.revision)
        if not await self._index.write_all([(one, as_lost(one.entry)) for one in group], only_if=conditions):
            raise Busy(f"sandbox {group[0].id} has changed")
        for found in group:
            log.error("lost with node %s", state.member.id, extra={"sandbox": found.id})

    async def _move(self, group: list[Found], state: MemberState) -> None:
        saved = [one.entry.saved for one in group if one.entry.saved]
        waking = sum(was_meant_to_run(one.entry.sandbox) for one in group)
        need = Need(
            group[0].entry.sandbox.template_id,
            next((one.platform for one in saved if one.platform), None),
            needs_room=bool(waking),
            architecture=saved[0].architecture,
            size=waking or 1,
        )
        try:
            member = await self._placement.choose(need)
        except Busy:  # They then stay idle until there is room.
            member = await self._placement.choose(replace(need, needs_room=False))
        with self._placement.sending(member):
            await self._peers.call(member, "take", take_of(group, state.revision), Record, TAKE_SECONDS)

    async def close(self) -> None:
        await self._queue.close()
