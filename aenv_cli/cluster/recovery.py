"""After a failure: taking a dead node's sandboxes over, and a returning node's review of what it has."""

import asyncio
import logging
from contextlib import suppress

from aenv_cli.cluster.admission import Admission
from aenv_cli.cluster.chores import Chores
from aenv_cli.cluster.directory import Directory, Found
from aenv_cli.cluster.ledger import Ledger
from aenv_cli.cluster.moves import TAKE_SECONDS, Moves, Take
from aenv_cli.cluster.peers import Peers
from aenv_cli.cluster.placement import Need, Placement, favourites
from aenv_cli.cluster.roster import Roster, Seat
from aenv_cli.errors import AenvError, Busy, NotFound
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.host import machines_folder
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Sandbox, now
from aenv_cli.runtime.vmm import end_machines

log = logging.getLogger(__name__)

_AT_ONCE = 16


def _was_meant_to_run(sandbox: Sandbox) -> bool:
    # One that dozes with no idle time of its own may have been in the middle of a move.
    return sandbox.state == "running" or (sandbox.dozing and not sandbox.options.idle_pause)


class Takeover:
    """One node, which the dead one's ID picks, does this. If two do, the conditions on each write decide."""

    def __init__(
        self, node_id: str, roster: Roster, directory: Directory, placement: Placement, peers: Peers
    ):
        self._node_id = node_id
        self._roster = roster
        self._directory = directory
        self._placement = placement
        self._peers = peers
        self._turns = asyncio.Semaphore(_AT_ONCE)
        # The revision of each dead node's record for which the work is done.
        self._done: dict[str, int] = {}
        self._chores = Chores("take over from node", self._take_over, patience=60)

    def look(self) -> None:
        for node, seat in self._roster.seats.items():
            is_due = seat.is_dead and self._done.get(node) != seat.revision and node not in self._chores.keys
            if is_due and [one.id for one in favourites(node, self._roster.alive)] == [self._node_id]:
                self._chores.plan(node)

    async def _take_over(self, node: str) -> None:
        seat = self._roster.seats.get(node)
        if not seat or not seat.is_dead:
            return
        owned = [found for found in await self._directory.owned_by(node) if not found.entry.lost]
        results = await asyncio.gather(
            *(self._rescue(found, seat) for found in owned), return_exceptions=True
        )
        for failure in filter(None, results):
            raise failure
        self._done[node] = seat.revision

    async def _rescue(self, found: Found, seat: Seat) -> None:
        sandbox, saved = found.entry.sandbox, found.entry.saved
        async with self._turns:
            if saved is None:
                lost = found.entry.model_copy(update={"lost": True})
                conditions = self._roster.is_still_absent(seat.member.id, seat.revision)
                if not await self._directory.write(found, lost, only_if=conditions):
                    raise Busy(f"sandbox {found.id} has changed")
                log.error("lost with node %s", seat.member.id, extra={"sandbox": found.id})
                return
            wake = _was_meant_to_run(sandbox)
            try:
                member = await self._placement.choose(
                    Need(sandbox.template_id, saved.platform, needs_room=wake)
                )
            except Busy:  # It then dozes until there is room.
                member = await self._placement.choose(
                    Need(sandbox.template_id, saved.platform, needs_room=False)
                )
            with self._placement.sending(member):
                take = Take(sandbox_id=found.id, revision=found.revision, dead_at=seat.revision, wake=wake)
                await self._peers.call(member, "take", take, Record, TAKE_SECONDS)

    async def close(self) -> None:
        await self._chores.close()


class Review:
    def __init__(self, node: Node, directory: Directory, ledger: Ledger, admission: Admission, moves: Moves):
        self._node = node
        self._directory = directory
        self._ledger = ledger
        self._admission = admission
        self._moves = moves
        self._arrivals = Chores("bring back sandbox", self._finish_arrival, patience=60)

    async def run(self) -> None:
        """The node has just joined, so nothing more can be taken from it. Its VMMs are stopped, or were
        permitted all along."""
        table, ledger = self._node.catalog.sandboxes, self._ledger
        owned = {found.id: found for found in await self._directory.owned_by(self._node.id)}
        for sandbox_id in ({sandbox.id for sandbox in table.by_start()} | ledger.marks.keys()) - owned.keys():
            was_recorded = sandbox_id in ledger.marks
            found = await self._directory.get(sandbox_id)
            is_foreign = found.entry.node != self._node.id if found else was_recorded
            if is_foreign and table.get(sandbox_id):
                with suppress(NotFound):
                    await self._give_up(sandbox_id)
            else:
                ledger.review(sandbox_id)
        for found in owned.values():
            ledger.resume(found)
            if not table.get(found.id) and found.id not in ledger.marks:
                self._arrivals.plan(found.id)

    async def _give_up(self, sandbox_id: str) -> None:
        node, fleet = self._node, self._node.fleet
        while sandbox_id in self._admission.launching:
            await end_machines(machines_folder(node.home), but={one.name for one in fleet.instances.values()})
            await asyncio.sleep(0.2)
        if instance := fleet.instances.get(sandbox_id):
            await instance.machine.kill()
        async with fleet.locked(sandbox_id) as sandbox:
            is_in_store = sandbox.state == "paused" and sandbox.snapshot_id == self._ledger.marks.get(
                sandbox_id
            )
        if not is_in_store:
            name = f"fenced-{sandbox_id}-{now():%Y%m%dT%H%M%S}"
            await node.sandboxes.snapshot(sandbox_id, name=name, memory=sandbox.state != "crashed")
            log.warning("no longer this node's; its copy is kept as %s", name, extra={"sandbox": sandbox_id})
        async with fleet.locked(sandbox_id) as sandbox:
            self._ledger.release(sandbox)

    async def _finish_arrival(self, sandbox_id: str) -> None:
        """etcd gives it to this node, whose last process ended before it had stored that."""
        await self._moves.at_rest(sandbox_id)
        found = await self._directory.get(sandbox_id)
        if not found or found.entry.node != self._node.id or self._node.catalog.sandboxes.get(sandbox_id):
            return
        if sandbox_id in self._ledger.marks:
            return
        if found.entry.saved:
            wake = _was_meant_to_run(found.entry.sandbox)
            await self._moves.take(Take(sandbox_id=sandbox_id, revision=found.revision, wake=wake))
        elif not await self._directory.write(found, found.entry.model_copy(update={"lost": True})):
            raise AenvError(f"sandbox {sandbox_id} has changed")

    async def close(self) -> None:
        await self._arrivals.close()
