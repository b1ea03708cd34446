"""The cluster's sandboxes in etcd. Each write names the revision that it replaces, so a stale one fails."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime

from aenv_cli.cluster import schema
from aenv_cli.cluster.etcd import BATCH, Etcd, Item, Json
from aenv_cli.cluster.schema import SANDBOX_NAMES, SANDBOXES, Entry
from aenv_cli.errors import Busy, Conflict, InvalidInput
from aenv_cli.runtime.projects import current_project, qualified, sees
from aenv_cli.runtime.records import Sandbox, shortened

# A listing whose filter matches few sandboxes returns a short page once it has looked at this many.
SCAN_LIMIT = 2000

Position = tuple[datetime, str]


@dataclass(frozen=True)
class Found:
    entry: Entry
    revision: int

    @property
    def id(self) -> str:
        return self.entry.sandbox.id


# An entry as it was read, and what is to replace it. None is no entry.
Change = tuple[Found | None, Entry | None]


def _found(item: Item) -> Found:
    return Found(schema.parse(Entry, item), item.revision)


def _index_keys(entry: Entry | None) -> set[str]:
    if entry is None:
        return set()
    sandbox = entry.sandbox
    orders = [schema.order_key(sandbox.started_at, sandbox.id, newest_first=way) for way in (True, False)]
    keys = {schema.owned_key(entry.node, sandbox.id), *orders}
    keys |= {schema.members_prefix(one, entry.node) + sandbox.id for one in sandbox.options.network_ids}
    if own := schema.project_prefix(sandbox.project):
        live = [f"{schema.LIVE}{sandbox.id}/{sandbox.memory_mb}"] if entry.shown.is_live else []
        keys |= {own + key for key in (SANDBOXES + sandbox.id, *orders, *live)}
    return keys


def _name_key(sandbox: Sandbox) -> str:
    return SANDBOX_NAMES + qualified(sandbox.options.name, sandbox.project)


def _name_keys(entry: Entry | None) -> set[str]:
    return {_name_key(entry.sandbox)} if entry and entry.sandbox.options.name else set()


def groups_among(entries: Sequence[Found]) -> list[list[Found]]:
    """Put together those that a chain of private networks joins."""
    groups: dict[str, list[Found]] = {}
    group_of_network: dict[str, str] = {}
    for found in entries:
        joined = {group_of_network.get(one, "") for one in found.entry.sandbox.options.network_ids}
        group = groups[found.id] = [*(one for key in joined for one in groups.pop(key, ())), found]
        group_of_network |= {key: found.id for one in group for key in one.entry.sandbox.options.network_ids}
    return list(groups.values())


class SandboxIndex:
    def __init__(self, etcd: Etcd) -> None:
        self._etcd = etcd

    async def get(self, sandbox_id: str) -> Found | None:
        item = await self._etcd.get(SANDBOXES + sandbox_id)
        return _found(item) if item else None

    async def find(self, reference: str) -> Found | None:
        """Find a sandbox that the caller sees by its ID, its name or a unique prefix of the ID."""
        etcd, own = self._etcd, schema.project_prefix(current_project())
        if not reference:
            return None
        if (exact := await self.get(reference)) and sees(exact.entry.sandbox.project):
            return exact
        named, begun = await etcd.read_all(
            etcd.key(SANDBOX_NAMES + qualified(reference)),
            etcd.under(own + SANDBOXES + shortened(reference), limit=2),
        )
        if named:
            return await self.get(named[0].value.decode())
        if len(begun) > 1:
            raise InvalidInput(
                f"{reference!r} begins the ID of more than one sandbox", hint="give more of the ID"
            )
        if not begun:
            return None
        return await self.get(begun[0].value.decode()) if own else _found(begun[0])

    def changes(self, before: Entry | None, after: Entry | None) -> list[Json]:
        """Return what replaces one entry by another, with its indexes. None is no entry."""
        etcd, either = self._etcd, after or before
        assert either
        sandbox_id = either.sandbox.id
        old, new = _index_keys(before), _index_keys(after)
        changes = [*map(etcd.delete, old - new), *(etcd.put(key, sandbox_id) for key in new - old)]
        key = SANDBOXES + sandbox_id
        changes.append(
            etcd.put(key, after.model_dump_json(exclude_defaults=True)) if after else etcd.delete(key)
        )
        for name_key in _name_keys(before) - _name_keys(after):
            changes.append(etcd.when(etcd.holds(name_key, sandbox_id), etcd.delete(name_key)))
        for name_key in _name_keys(after) - _name_keys(before):
            # This also takes the name off the lease that reserved it.
            changes.append(etcd.when(etcd.holds(name_key, sandbox_id), etcd.put(name_key, sandbox_id)))
        return changes

    async def write(self, before: Found | None, after: Entry | None, *, only_if: Sequence[Json] = ()) -> int:
        """Return the new revision, or 0 if the entry has changed since `before` or a condition fails."""
        return await self.write_all([(before, after)], only_if=only_if)

    async def write_all(self, changes: Sequence[Change], *, only_if: Sequence[Json] = ()) -> int:
        """Like `write`, for several entries at one moment."""
        etcd, conditions, writes = self._etcd, [*only_if], []
        for before, after in changes:
            either = after or (before and before.entry)
            assert either
            conditions.append(etcd.is_at(SANDBOXES + either.sandbox.id, before.revision if before else 0))
            writes.append(etcd.as_one(self.changes(before.entry if before else None, after)))
        return await etcd.commit(writes, only_if=conditions)

    async def reserve_name(self, sandbox: Sandbox, lease: int) -> None:
        etcd, name = self._etcd, sandbox.options.name
        key = _name_key(sandbox)
        while not await etcd.commit([etcd.put(key, sandbox.id, lease)], only_if=[etcd.is_at(key, 0)]):
            if holder := await etcd.get(key):
                if holder.value.decode() == sandbox.id:
                    return
                raise Conflict(
                    f"sandbox {holder.value.decode()} has the name {name!r}",
                    hint="choose another, or remove that one",
                )

    async def release_name(self, sandbox: Sandbox) -> None:
        etcd, key = self._etcd, _name_key(sandbox)
        await etcd.commit([etcd.delete(key)], only_if=[etcd.holds(key, sandbox.id)])

    async def _indexed(self, prefix: str, after: str = "") -> AsyncIterator[Found]:
        # One more than a full page of a listing, which tells whether another follows.
        async for page in self._etcd.pages(prefix, after=after, size=BATCH + 1):
            keys = (self._etcd.key(SANDBOXES + item.value.decode()) for item in page)
            for items in await self._etcd.read_all(*keys):
                if items:
                    yield _found(items[0])

    async def owned_by(self, node: str) -> list[Found]:
        return [found async for found in self._indexed(schema.owned_key(node)) if found.entry.node == node]

    async def members(self, network_id: str) -> list[Found]:
        return [found async for found in self._indexed(schema.members_prefix(network_id))]

    async def is_whole(self, group: Sequence[Found]) -> list[Json]:
        """Conditions for a write: these are all the members of their networks, and no other is joining."""
        etcd, ids = self._etcd, {one.id for one in group}
        conditions = []
        for network in {network for one in group for network in one.entry.sandbox.options.network_ids}:
            keys = etcd.under(schema.members_prefix(network))
            items = await etcd.read(keys)
            if not ids.issuperset(item.value.decode() for item in items):
                raise Busy(f"network {network} is getting another member", hint="try again", cause="moved")
            conditions.append(etcd.none_after(keys, max((item.revision for item in items), default=0)))
        return conditions

    async def page(
        self, keep: Callable[[Sandbox], bool], limit: int, *, newest_first: bool, past: Position | None
    ) -> tuple[list[Sandbox], Position | None]:
        """Return sandboxes by the time of their start, and where the next page begins if there may be one."""
        own = schema.project_prefix(current_project())
        prefix = own + (schema.NEWEST if newest_first else schema.OLDEST)
        after = own + schema.order_key(*past, newest_first=newest_first) if past else ""
        rows: list[Sandbox] = []
        scanned = 0
        async for found in self._indexed(prefix, after):
            sandbox = found.entry.shown
            is_kept = keep(sandbox)
            if scanned >= SCAN_LIMIT or (is_kept and len(rows) == limit):
                return rows, past
            scanned, past = scanned + 1, (sandbox.started_at, sandbox.id)
            if is_kept:
                rows.append(sandbox)
        return rows, None
