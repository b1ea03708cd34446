"""The cluster's templates, snapshots and their names.

Every node's catalog mirrors them, without their data, so that each route finds them as on a single node.
The node remembers the state that it and etcd last agreed on. What differs from that here is its own change,
and what differs in etcd is another node's.
"""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager

from aenv_cli.cluster import schema
from aenv_cli.cluster.etcd import BATCH, Etcd, Item, Json
from aenv_cli.cluster.membership.lease import NodeLease
from aenv_cli.cluster.schema import LIBRARY, LIBRARY_CHANGED, LIBRARY_SHRANK, LOCKS, ClusterConfig, Stored
from aenv_cli.cluster.store.roots import Roots
from aenv_cli.cluster.work_queue import WorkQueue, finished, note
from aenv_cli.errors import CorruptData, Incompatible, NotFound
from aenv_cli.runtime.catalog.builds import Build
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.records import new_id
from aenv_cli.runtime.templates.service import LAST_PULLED

log = logging.getLogger(__name__)

SNAPSHOT, _NAME, _BUILD, _LAST = "snapshot/", "name/", "build/", "last-pulled"
_PATIENCE = 30
_LOCK_POLL = 0.25


class SharedSnapshots:
    def __init__(self, core: Core, config: ClusterConfig, etcd: Etcd, lease: NodeLease, roots: Roots) -> None:
        self._core = core
        self._table = core.catalog.snapshots
        self._builds = core.catalog.builds
        self._etcd = etcd
        self._lease = lease
        self._roots = roots
        self._meta = f"cluster:{config.id}:library:"
        # In all these maps, each key leads to a snapshot's ID.
        self._agreed = core.catalog.meta_under(self._meta)
        self._remote: dict[str, Item] = {}
        self._read_at = self._applied_at = 0
        self._lock = asyncio.Lock()
        self._is_mirroring = False
        self._shares = WorkQueue("share snapshot", self._share, patience=_PATIENCE)
        self._mirror = WorkQueue("read the cluster's", lambda _: self._refresh(), patience=0)
        self._unlocks = WorkQueue("release", self._unlock, patience=0)
        self._table.on_change.add(self._changed)

    def _changed(self, snapshot_id: str) -> None:
        if not self._is_mirroring:
            note(self._shares.plan(snapshot_id))

    def review(self) -> None:
        """Share what an earlier process, or the home before it joined, did not."""
        for snapshot_id in {value for _, value in self._local().items() ^ self._agreed.items()}:
            self._shares.plan(snapshot_id)

    def _local(self) -> dict[str, str]:
        state = {SNAPSHOT + one: one for one in self._table.visible_ids()}
        state |= {_NAME + name: one for name, one in self._table.ids_by_name().items()}
        others = {_BUILD + build: one for build, one in self._builds.snapshots_by_build().items()}
        # What follows the key is empty for the operator, and else names a project.
        others |= {_LAST + whose: one for whose, one in self._core.catalog.meta_under(LAST_PULLED).items()}
        return state | {key: one for key, one in others.items() if SNAPSHOT + one in state}

    def _agree(self, key: str, value: str | None) -> None:
        if value is None:
            self._core.catalog.delete_meta(self._meta + key)
            self._agreed.pop(key, None)
        else:
            self._core.catalog.set_meta(self._meta + key, value)
            self._agreed[key] = value

    async def _share(self, snapshot_id: str) -> None:
        etcd, own_key = self._etcd, SNAPSHOT + snapshot_id
        snapshot, stored = self._table.get(snapshot_id), None
        if snapshot and snapshot.kind in ("template", "snapshot") and own_key not in self._agreed:
            stored = await self._roots.share(snapshot)
        elif own_key in self._agreed and (not snapshot or snapshot.kind == "internal"):
            # What has taken its names goes first, so that they never stand for nothing.
            local = self._local()
            heirs = {local.get(key) for key, value in self._agreed.items() if value == snapshot_id}
            await finished(*map(self._shares.plan, filter(None, heirs - {snapshot_id})))
        async with self._lock:
            local = self._local()
            puts = [key for key, value in local.items() if value == snapshot_id != self._agreed.get(key)]
            if own_key in puts and not stored:
                return  # It has become visible meanwhile, which planned another run.
            drops = [key for key, value in self._agreed.items() if value == snapshot_id and key not in local]
            changes: list[tuple[str, Json]] = []
            for key in sorted(puts, key=lambda key: key != own_key):
                record = stored if key == own_key else self._builds.get(key.removeprefix(_BUILD))
                changes.append(
                    (key, etcd.put(LIBRARY + key, record.model_dump_json() if record else snapshot_id))
                )
            for key in sorted(drops, key=lambda key: key == own_key):
                drop = etcd.delete(LIBRARY + key)
                # Another node may have given the name to another snapshot.
                is_ours = etcd.holds(LIBRARY + key, snapshot_id)
                changes.append(
                    (key, drop if key.startswith((SNAPSHOT, _BUILD)) else etcd.when(is_ours, drop))
                )
            signals = [etcd.put(LIBRARY_CHANGED), *([etcd.put(LIBRARY_SHRANK)] if drops else [])]
            for start in range(0, len(changes), BATCH):
                batch = dict(changes[start : start + BATCH])
                await etcd.commit([*batch.values(), *signals])
                for key in batch:
                    self._agree(key, local.get(key))
        if own_key not in local and (stored or own_key in drops):
            await self._roots.unshare(snapshot_id)

    async def settled(self) -> None:
        """Return once the other nodes can see what has changed here."""
        await finished(*map(self._shares.plan, self._shares.keys))

    async def refresh(self) -> None:
        """Return once this node sees what the others had changed when it was called."""
        await finished(self._mirror.plan("templates"))

    async def _refresh(self) -> None:
        etcd = self._etcd
        signal = await etcd.get(LIBRARY_CHANGED)
        changed = signal.revision if signal else 0
        if changed == self._applied_at:
            return
        async with self._lock:
            # What was removed leaves no trace to read, so a removal has the whole library read again.
            items, removals = await etcd.read_all(
                etcd.under(LIBRARY) | {"min_mod_revision": self._read_at + 1}, etcd.key(LIBRARY_SHRANK)
            )
            if removals and removals[0].revision > self._read_at > 0:
                items = await etcd.read(etcd.under(LIBRARY))
                self._remote.clear()
            self._remote |= {item.key.removeprefix(LIBRARY): item for item in items}
            self._read_at = changed
            await self._apply()
            self._applied_at = changed

    async def _apply(self) -> None:
        fresh = [
            schema.parse(Stored, item)
            for key, item in self._remote.items()
            if key.startswith(SNAPSHOT) and key not in self._agreed
        ]
        with ExitStack() as pins:
            for stored in fresh:
                pins.enter_context(self._core.snapshots.pinning(stored.id))
            failures = await asyncio.gather(*map(self._roots.fetch, fresh), return_exceptions=True)
            self._is_mirroring = True
            try:
                with self._core.catalog.transaction():
                    self._mirror_all(
                        [one for one, failure in zip(fresh, failures, strict=True) if not failure]
                    )
            except BaseException:
                self._agreed = self._core.catalog.meta_under(self._meta)
                raise
            finally:
                self._is_mirroring = False
        for failure in failures:
            # One that is damaged, or of a later release, must not hide the others.
            if isinstance(failure, NotFound | CorruptData | Incompatible):
                log.warning("cannot mirror a snapshot: %s", failure)
            elif failure:
                raise failure

    def _mirror_all(self, fresh: list[Stored]) -> None:
        table = self._table
        for stored in fresh:
            table.reveal(stored.id, stored.kind, stored.source)
            if stored.cache_key and not table.cached(stored.cache_key):
                table.set_cache_key(stored.id, stored.cache_key)
            self._agree(SNAPSHOT + stored.id, stored.id)
        local = self._local()
        for key, item in sorted(self._remote.items(), key=lambda pair: pair[1].revision):
            if key.startswith(SNAPSHOT) or (key.startswith(_BUILD) and key in self._agreed):
                continue
            build = schema.parse(Build, item) if key.startswith(_BUILD) else None
            value = build.snapshot_id if build else item.value.decode()
            # A change of our own that is not shared yet comes later, and so wins.
            if SNAPSHOT + value in local and local.get(key) == self._agreed.get(key) != value:
                if build:
                    self._builds.put(build)
                elif key.startswith(_LAST):
                    self._core.catalog.set_meta(LAST_PULLED + key.removeprefix(_LAST), value)
                else:
                    table.set_name(key.removeprefix(_NAME), value)
                self._agree(key, value)
        # Builds last: their records go with their template's last tag.
        for key in sorted(self._agreed.keys() - self._remote.keys(), reverse=True):
            if key.startswith(SNAPSHOT):
                self._core.snapshots.discard(self._agreed[key])
            elif key.startswith(_NAME) and local.get(key) == self._agreed[key]:
                table.remove_name(key.removeprefix(_NAME))
            elif build := self._builds.get(key.removeprefix(_BUILD)):
                is_tagged = table.named(build.name) or table.names_under(f"{build.name}:")
                if not is_tagged and all(one.is_over for one in self._builds.of_name(build.name)):
                    self._builds.forget_name(build.name)
            self._agree(key, None)
        for key, value in list(self._agreed.items()):
            if SNAPSHOT + value not in self._agreed:  # It went with its snapshot.
                self._agree(key, None)

    @asynccontextmanager
    async def exclusively(self, subject: str) -> AsyncIterator[None]:
        """Be the only node that makes `subject`, and begin with what the last one made."""
        etcd, holder = self._etcd, new_id()
        key = LOCKS + hashlib.sha256(subject.encode(errors="replace")).hexdigest()[:32]
        try:
            # Whoever holds it has bounds on its own steps, and loses it with its lease.
            while not await etcd.commit(
                [etcd.put(key, holder, self._lease.id)], only_if=[etcd.is_at(key, 0)]
            ):
                await asyncio.sleep(_LOCK_POLL)
            await self.refresh()
            yield
            await self.settled()
        finally:
            self._unlocks.plan(f"{key} {holder}")

    async def _unlock(self, held: str) -> None:
        key, holder = held.split()
        await self._etcd.commit([self._etcd.delete(key)], only_if=[self._etcd.holds(key, holder)])

    async def close(self) -> None:
        for queue in (self._shares, self._mirror, self._unlocks):
            await queue.close()
