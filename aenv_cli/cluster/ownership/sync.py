"""Keeps the entries of this node's sandboxes true, and makes their snapshots durable.

The members of a network are uploaded and recorded together, so that etcd never has half of a capture.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

from aenv_cli.cluster.membership.lease import NodeLease
from aenv_cli.cluster.ownership.index import Change, Found, SandboxIndex
from aenv_cli.cluster.schema import ClusterConfig, Entry, Saved
from aenv_cli.cluster.store.roots import Roots
from aenv_cli.cluster.work_queue import WorkQueue, finished, note
from aenv_cli.errors import Busy, Conflict
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.records import Sandbox

_STORE_PATIENCE = 30
# Keeps an upload out of the way of a resume that follows its pause at once.
_UPLOAD_DELAY = 0.2


@dataclass
class _Tracked:
    # The entry as it was last read or written; None if that is not known.
    found: Found | None = None
    is_new: bool = True
    # The newest upload, which etcd may not name yet.
    saved: Saved | None = None
    # Snapshots that etcd names, or that a write which got no answer may still make it name.
    named: set[str | None] = field(default_factory=set)
    is_removed: bool = False
    is_foreign: bool = False


class _Update(NamedTuple):
    tracked: _Tracked
    found: Found | None
    entry: Entry
    # Writing even an unchanged entry makes every write that is still on its way fail.
    is_due: bool


class OwnerSync:
    def __init__(
        self, core: Core, config: ClusterConfig, index: SandboxIndex, lease: NodeLease, roots: Roots
    ) -> None:
        self._core = core
        self._records = core.records
        self._index = index
        self._lease = lease
        self._roots = roots
        self._meta = f"cluster:{config.id}:sandbox:"
        # For each sandbox that etcd has been told of, its durable snapshot or "". It outlives the process.
        self.marks = core.catalog.meta_under(self._meta)
        self._tracked: dict[str, _Tracked] = {}
        self._releasing = ""
        self._turns: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._writes = WorkQueue("record sandbox", self._write, patience=lease.member.lease_seconds)
        self._uploads = WorkQueue("upload sandbox", self._upload, patience=_STORE_PATIENCE)
        core.records.on_change.add(self._follow)

    def _mark(self, sandbox_id: str, saved: Saved | None) -> None:
        stored_id = saved.snapshot.id if saved else ""
        if self.marks.get(sandbox_id) != stored_id:
            self._core.catalog.set_meta(self._meta + sandbox_id, stored_id)
            self.marks[sandbox_id] = stored_id

    def untrack(self, sandbox_id: str) -> None:
        self._core.catalog.delete_meta(self._meta + sandbox_id)
        self.marks.pop(sandbox_id, None)
        self._tracked.pop(sandbox_id, None)

    def _follow(self, sandbox_id: str, sandbox: Sandbox | None) -> None:
        if sandbox_id == self._releasing:
            return
        tracked = self._tracked.setdefault(sandbox_id, _Tracked())
        tracked.is_removed = sandbox is None
        note(self._writes.plan(sandbox_id))
        if sandbox and self._needs_upload(sandbox, tracked):
            self._uploads.plan(sandbox_id)

    def resume(self, found: Found) -> None:
        """Take up an entry that an earlier process or term left, and bring it up to date."""
        tracked = self._tracked.setdefault(found.id, _Tracked())
        tracked.is_new = False
        tracked.saved = tracked.saved or found.entry.saved
        tracked.named.update(found.entry.saved.ids if found.entry.saved else ())
        if self._records.get(found.id) or found.id in self.marks:
            self.review(found.id)

    def review(self, sandbox_id: str) -> None:
        self._tracked.setdefault(sandbox_id, _Tracked()).found = None
        self._follow(sandbox_id, self._records.get(sandbox_id))

    def receive(self, arrivals: Sequence[tuple[Found, str]]) -> None:
        """Add sandboxes that have just become this node's, each with its event."""
        try:
            # A mark with no sandbox would mean that it was removed here.
            with self._core.catalog.transaction():
                for found, event in arrivals:
                    saved = found.entry.saved
                    assert saved
                    self._tracked[found.id] = _Tracked(found, is_new=False, saved=saved, named=set(saved.ids))
                    self._mark(found.id, saved)
                    self._records.move_in(found.entry.shown, event)
        except BaseException:
            for found, _ in arrivals:
                self.marks.pop(found.id, None)
            raise

    def release(self, sandbox: Sandbox) -> None:
        """Drop a sandbox that no longer runs, and is no longer this node's."""
        self._releasing = sandbox.id
        try:
            with self._core.catalog.transaction():
                self._records.move_out(sandbox)
                self.untrack(sandbox.id)
        finally:
            self._releasing = ""

    def names(self, snapshot_id: str) -> bool:
        return any(snapshot_id in tracked.named for tracked in self._tracked.values())

    def _turn(self, work: str, sandbox_id: str) -> asyncio.Lock:
        return self._turns.setdefault((work, sandbox_id), asyncio.Lock())

    @asynccontextmanager
    async def _with_peers(self, work: str, sandbox_id: str) -> AsyncIterator[list[str]]:
        """Yield its ID and those of its networks' members, while nothing else does that work for them."""
        ids = sorted({sandbox_id, *(one.id for one in self._core.members.group_of(sandbox_id))})
        async with AsyncExitStack() as turns:
            for one in ids:
                await turns.enter_async_context(self._turn(work, one))
            yield ids

    async def _write(self, sandbox_id: str) -> None:
        async with self._with_peers("write", sandbox_id) as ids:
            known = [(one, tracked) for one in ids if (tracked := self._tracked.get(one))]
            read = [(one, tracked, *await self._read(one, tracked)) for one, tracked in known]
            # With no wait between them, so that they are of one moment.
            updates = [update for row in read if (update := self._update_of(*row))]
            gone = [(one, tracked, found) for one, tracked, found, _ in read if not self._records.get(one)]
            await self._put(updates)
            for one, tracked, found in gone:
                await self._delete(one, tracked, found)

    async def _read(self, sandbox_id: str, tracked: _Tracked) -> tuple[Found | None, bool]:
        """Return its entry, and whether that was known for certain."""
        # Until this write is known to have happened, nothing is.
        known, tracked.found = tracked.found, None
        is_new, tracked.is_new = tracked.is_new and sandbox_id not in self.marks, False
        was_marked = sandbox_id in self.marks
        found = known or (None if is_new else await self._index.get(sandbox_id))
        tracked.is_foreign = found.entry.node != self._core.node_id if found else was_marked
        return found, known is not None

    def _update_of(
        self, sandbox_id: str, tracked: _Tracked, found: Found | None, is_certain: bool
    ) -> _Update | None:
        if tracked.is_foreign or not (sandbox := self._records.get(sandbox_id)):
            return None
        entry = Entry(
            node=self._core.node_id,
            token=found.entry.token if found else 1,
            sandbox=sandbox.but(machine=None, node="", stored_id=""),
            saved=tracked.saved or (found.entry.saved if found else None),
        )
        return _Update(tracked, found, entry, not (found and is_certain and found.entry == entry))

    async def _put(self, updates: list[_Update]) -> None:
        for _, found, entry, _ in updates:
            if not found and entry.sandbox.options.name:
                # A home that joins may bring a name that is taken. The ID still serves.
                with suppress(Conflict):
                    await self._index.reserve_name(entry.sandbox, self._lease.id)
        changes = [(one.found, one.entry) for one in updates if one.is_due]
        revision = await self._commit(changes) if changes else 0
        for tracked, found, entry, is_due in updates:
            if self._tracked.get(sandbox_id := entry.sandbox.id) is tracked:
                tracked.found = Found(entry, revision) if is_due else found
                tracked.saved = tracked.saved or entry.saved
                tracked.named = {one for kept in (entry.saved, tracked.saved) if kept for one in kept.ids}
                self._mark(sandbox_id, entry.saved)
                self._records.note_stored(sandbox_id, self._core.node_id, self.marks[sandbox_id])

    async def _delete(self, sandbox_id: str, tracked: _Tracked, found: Found | None) -> None:
        if found and tracked.is_removed and not tracked.is_foreign:
            await self._commit([(found, None)])
        if tracked.is_removed and self._tracked.get(sandbox_id) is tracked:
            self.untrack(sandbox_id)

    async def _commit(self, changes: Sequence[Change]) -> int:
        if revision := await self._index.write_all(changes, only_if=[self._lease.is_current]):
            return revision
        raise Busy("the node's lease or the sandbox's entry has changed", hint="try again in a moment")

    async def is_still_ours(self, sandbox_id: str) -> bool:
        """Settle a hand-over: after True no other node can complete it. It waits until etcd answers."""
        while tracked := self._tracked.get(sandbox_id):
            async with self._turn("write", sandbox_id):
                tracked.found = None
            with suppress(Busy):
                await finished(self._writes.plan(sandbox_id))
                return not tracked.is_foreign
            await asyncio.sleep(1)
        return False

    def _needs_upload(self, sandbox: Sandbox, tracked: _Tracked) -> bool:
        if tracked.is_foreign:
            return False
        if tracked.saved:
            return tracked.saved.ids != (sandbox.snapshot_id, sandbox.salvage_id)
        # Going back to the template that it began as would be no rescue.
        return (
            sandbox.state != "running"
            or self._core.snapshots.get(sandbox.snapshot_id).sandbox_id == sandbox.id
        )

    async def _upload(self, sandbox_id: str) -> None:
        await asyncio.sleep(_UPLOAD_DELAY)
        async with self._with_peers("upload", sandbox_id) as ids:
            due = [
                (sandbox, tracked)
                for sandbox in filter(None, map(self._records.get, ids))
                if (tracked := self._tracked.get(sandbox.id)) and self._needs_upload(sandbox, tracked)
            ]
            with ExitStack() as pins:
                for sandbox, tracked in due:
                    tracked.named.update((sandbox.snapshot_id, sandbox.salvage_id))
                    pins.enter_context(self._core.snapshots.pinning(sandbox.snapshot_id))
                uploads = [await self._uploaded(sandbox) for sandbox, _ in due]
                for (sandbox, tracked), saved in zip(due, uploads, strict=True):
                    tracked.saved = saved
                    tracked.named.update(saved.ids)
                    self._writes.plan(sandbox.id)

    async def _uploaded(self, sandbox: Sandbox) -> Saved:
        manifest = self._core.snapshots.get(sandbox.snapshot_id).manifest
        salvage = await self._roots.hold(sandbox.salvage_id) if sandbox.salvage_id else None
        return Saved(
            snapshot=await self._roots.hold(sandbox.snapshot_id),
            salvage=salvage,
            taken_at=manifest.created,
            platform=manifest.frozen.platform if manifest.frozen else None,
            architecture=manifest.architecture,
        )

    async def recorded(self, sandbox_id: str) -> None:
        """Return once etcd has the sandbox's record as it is now."""
        await finished(self._writes.plan(sandbox_id))

    def is_uploading(self, sandbox_id: str) -> bool:
        return sandbox_id in self._uploads.keys

    async def make_durable(self, sandbox_id: str) -> None:
        """Return once the sandbox's last snapshot is in the store, and etcd names it."""
        await finished(self._uploads.plan(sandbox_id))
        await finished(self._writes.plan(sandbox_id))
        if (tracked := self._tracked.get(sandbox_id)) and tracked.is_foreign:
            raise Busy(f"sandbox {sandbox_id} has moved to another node", hint="try again")

    async def flush(self) -> None:
        await asyncio.gather(*map(self.make_durable, {*self._uploads.keys, *self._writes.keys}))

    async def close(self) -> None:
        await self._uploads.close()
        await self._writes.close()
