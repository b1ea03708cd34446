"""Keeps the entries of this node's sandboxes true, and makes their snapshots durable."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field

from aenv_cli.cluster.chores import Chores, finished, note
from aenv_cli.cluster.directory import Directory, Found
from aenv_cli.cluster.holdings import Holdings
from aenv_cli.cluster.layout import Charter, Entry, Saved
from aenv_cli.cluster.session import Session
from aenv_cli.errors import Busy, Conflict
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Sandbox

_STORE_PATIENCE = 30
# Keeps an upload out of the way of a resume that follows its pause at once.
_UPLOAD_DELAY = 0.2


@dataclass
class _Account:
    # The entry as it was last read or written; None if that is not known.
    found: Found | None = None
    is_new: bool = True
    # The newest upload, which etcd may not name yet.
    saved: Saved | None = None
    # Snapshots that etcd names, or that a write which got no answer may still make it name.
    named: set[str | None] = field(default_factory=set)
    is_removed: bool = False
    is_foreign: bool = False


class Ledger:
    def __init__(
        self, node: Node, charter: Charter, directory: Directory, session: Session, holdings: Holdings
    ) -> None:
        self._node = node
        self._table = node.catalog.sandboxes
        self._directory = directory
        self._session = session
        self._holdings = holdings
        self._meta = f"cluster:{charter.id}:sandbox:"
        # For each sandbox that etcd has been told of, its durable snapshot or "". It outlives the process.
        self.marks = node.catalog.meta_under(self._meta)
        self._accounts: dict[str, _Account] = {}
        self._releasing = ""
        self._writes = Chores("record sandbox", self._write, patience=session.member.lease_seconds)
        self._uploads = Chores("upload sandbox", self._upload, patience=_STORE_PATIENCE)
        node.fleet.stamp = self._stamp
        node.fleet.listeners.append(self._follow)

    def _stamp(self, sandbox: Sandbox) -> Sandbox:
        return sandbox.but(node=self._node.id, stored_id=self.marks.get(sandbox.id, ""))

    def _mark(self, sandbox_id: str, saved: Saved | None) -> None:
        stored_id = saved.snapshot.id if saved else ""
        if self.marks.get(sandbox_id) != stored_id:
            self._node.catalog.set_meta(self._meta + sandbox_id, stored_id)
            self.marks[sandbox_id] = stored_id

    def close_account(self, sandbox_id: str) -> None:
        self._node.catalog.delete_meta(self._meta + sandbox_id)
        self.marks.pop(sandbox_id, None)
        self._accounts.pop(sandbox_id, None)

    def _follow(self, sandbox_id: str, sandbox: Sandbox | None) -> None:
        if sandbox_id == self._releasing:
            return
        account = self._accounts.setdefault(sandbox_id, _Account())
        account.is_removed = sandbox is None
        note(self._writes.plan(sandbox_id))
        if sandbox and self._needs_upload(sandbox, account):
            self._uploads.plan(sandbox_id)

    def resume(self, found: Found) -> None:
        """Take up an entry that an earlier process or term left, and bring it up to date."""
        account = self._accounts.setdefault(found.id, _Account())
        account.is_new = False
        account.saved = account.saved or found.entry.saved
        account.named.update(found.entry.saved.ids if found.entry.saved else ())
        if self._table.get(found.id) or found.id in self.marks:
            self.review(found.id)

    def review(self, sandbox_id: str) -> None:
        self._accounts.setdefault(sandbox_id, _Account()).found = None
        self._follow(sandbox_id, self._table.get(sandbox_id))

    def receive(self, found: Found, event: str) -> None:
        """Add a sandbox that has just become this node's."""
        saved = found.entry.saved
        assert saved
        self._accounts[found.id] = _Account(found, is_new=False, saved=saved, named=set(saved.ids))
        try:
            # A mark with no sandbox would mean that it was removed here.
            with self._node.catalog.transaction():
                self._mark(found.id, saved)
                self._node.fleet.commit(found.entry.sandbox, event)
        except BaseException:
            self.marks.pop(found.id, None)
            raise

    def release(self, sandbox: Sandbox) -> None:
        """Drop a sandbox that no longer runs, and is no longer this node's."""
        self._releasing = sandbox.id
        try:
            with self._node.catalog.transaction():
                self._node.fleet.forget(sandbox)
                self.close_account(sandbox.id)
        finally:
            self._releasing = ""

    def names(self, snapshot_id: str) -> bool:
        return any(snapshot_id in account.named for account in self._accounts.values())

    async def _write(self, sandbox_id: str) -> None:
        if (account := self._accounts.get(sandbox_id)) is None:
            return
        # Until this write is known to have happened, nothing is.
        known, account.found = account.found, None
        is_new, account.is_new = account.is_new and sandbox_id not in self.marks, False
        was_marked = sandbox_id in self.marks
        found = known or (None if is_new else await self._directory.get(sandbox_id))
        sandbox = self._table.get(sandbox_id)
        account.is_foreign = found.entry.node != self._node.id if found else was_marked
        if sandbox is None:
            if found and account.is_removed and not account.is_foreign:
                await self._commit(found, None)
            if account.is_removed and self._accounts.get(sandbox_id) is account:
                self.close_account(sandbox_id)
        elif not account.is_foreign:
            await self._put(sandbox, account, found, is_certain=known is not None)

    async def _put(
        self, sandbox: Sandbox, account: _Account, found: Found | None, *, is_certain: bool
    ) -> None:
        saved = account.saved or (found.entry.saved if found else None)
        entry = Entry(
            node=self._node.id,
            token=found.entry.token if found else 1,
            sandbox=sandbox.but(machine=None, node="", stored_id=""),
            saved=saved,
        )
        if not found and sandbox.options.name:
            with suppress(Conflict):  # A home that joins may bring a name that is taken. The ID still serves.
                await self._directory.reserve_name(sandbox, self._session.lease)
        # Writing even an unchanged entry makes every write that is still on its way fail.
        if not (found and is_certain and found.entry == entry):
            found = Found(entry, await self._commit(found, entry))
        if self._accounts.get(sandbox.id) is not account:
            return
        account.found, account.saved = found, account.saved or saved
        account.named = {one for kept in (saved, account.saved) if kept for one in kept.ids}
        self._mark(sandbox.id, saved)
        if (current := self._table.get(sandbox.id)) and self._stamp(current) != current:
            self._node.fleet.commit(current)

    async def _commit(self, found: Found | None, entry: Entry | None) -> int:
        if revision := await self._directory.write(found, entry, only_if=[self._session.is_current]):
            return revision
        raise Busy("the node's lease or the sandbox's entry has changed", hint="try again in a moment")

    async def is_still_ours(self, sandbox_id: str) -> bool:
        """Settle a hand-over: after True no other node can complete it. It waits until etcd answers."""
        while account := self._accounts.get(sandbox_id):
            account.found = None
            with suppress(Busy):
                await finished(self._writes.plan(sandbox_id))
                return not account.is_foreign
            await asyncio.sleep(1)
        return False

    def _needs_upload(self, sandbox: Sandbox, account: _Account) -> bool:
        if account.is_foreign:
            return False
        if account.saved:
            return account.saved.ids != (sandbox.snapshot_id, sandbox.salvage_id)
        # Going back to the template that it began as would be no rescue.
        return (
            sandbox.state != "running"
            or self._node.snapshots.get(sandbox.snapshot_id).sandbox_id == sandbox.id
        )

    async def _upload(self, sandbox_id: str) -> None:
        await asyncio.sleep(_UPLOAD_DELAY)
        sandbox, account = self._table.get(sandbox_id), self._accounts.get(sandbox_id)
        if not (sandbox and account and self._needs_upload(sandbox, account)):
            return
        manifest = self._node.snapshots.get(sandbox.snapshot_id).manifest
        account.named.update((sandbox.snapshot_id, sandbox.salvage_id))
        with self._node.janitor.pinning(sandbox.snapshot_id):
            salvage = await self._holdings.hold(sandbox.salvage_id) if sandbox.salvage_id else None
            account.saved = Saved(
                snapshot=await self._holdings.hold(sandbox.snapshot_id),
                salvage=salvage,
                taken_at=manifest.created,
                platform=manifest.frozen.platform if manifest.frozen else None,
            )
            account.named.update(account.saved.ids)
        self._writes.plan(sandbox_id)

    def is_uploading(self, sandbox_id: str) -> bool:
        return sandbox_id in self._uploads.keys

    async def make_durable(self, sandbox_id: str) -> None:
        """Return once the sandbox's last snapshot is in the store, and etcd names it."""
        await finished(self._uploads.plan(sandbox_id))
        await finished(self._writes.plan(sandbox_id))
        if (account := self._accounts.get(sandbox_id)) and account.is_foreign:
            raise Busy(f"sandbox {sandbox_id} has moved to another node", hint="try again")

    async def flush(self) -> None:
        await asyncio.gather(*map(self.make_durable, {*self._uploads.keys, *self._writes.keys}))

    async def close(self) -> None:
        await self._uploads.close()
        await self._writes.close()
