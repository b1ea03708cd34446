"""The catalog's snapshots, their names and the layers that they need."""

import sqlite3
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import lru_cache

from aenv_cli.architectures import Architecture
from aenv_cli.errors import Forbidden
from aenv_cli.observers import Observers
from aenv_cli.registry.manifest import Manifest, Run
from aenv_cli.registry.reference import spellings
from aenv_cli.runtime.catalog.chains import USERS, ChainTable
from aenv_cli.runtime.catalog.lookup import id_with_prefix, literal, of_caller
from aenv_cli.runtime.catalog.manifests import layers_of, with_layers, without_layers
from aenv_cli.runtime.projects import (
    current_caller,
    current_project,
    is_shared,
    project_of,
    qualified,
    sees,
    shown,
)
from aenv_cli.runtime.records import Snapshot, SnapshotKind, shortened

_VISIBLE = "kind IN ('template', 'snapshot')"
_UNUSED = """kind = 'internal'
    AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE snapshot = snapshots.id)
    AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE salvage = snapshots.id)
    AND NOT EXISTS (SELECT 1 FROM volumes WHERE snapshot = snapshots.id)
    AND NOT EXISTS (SELECT 1 FROM snapshots AS later WHERE later.predecessor = snapshots.id)"""
_PAGE = 100
# Begins the cache key of a build's cache mount. Unlike other cached disks it is rewritten again and again.
CACHE_MOUNT_PREFIX = "mount:"


@lru_cache(maxsize=8)
def _manifest_of(kind: SnapshotKind, text: str, *chains: Run) -> Manifest:
    """Each start reads its snapshot several times. The key is what is stored, so nothing goes stale."""
    manifest = with_layers(text, chains)
    # A template is its own origin, whichever release made it and whatever it was built from.
    return manifest.as_origin() if kind == "template" else manifest


def _own_key(cache_key: str) -> str:
    """No project finds what another has cached. The key's beginning tells its kind, and so stays."""
    project = current_project()
    return f"{cache_key}~{project}" if project else cache_key


def _as_shown(names: list[str]) -> tuple[str, ...]:
    if not (project := current_project()):
        return tuple(names)
    return tuple(shown(name) for name in names if project_of(name) == project or is_shared(name))


def is_seen(snapshot: Snapshot) -> bool:
    """A project sees its own snapshots, and those that have a shared name."""
    return sees(snapshot.project) or bool(snapshot.names)


def check_is_own(snapshot: Snapshot) -> None:
    if not sees(snapshot.project):
        raise Forbidden(
            f"{snapshot.label} is shared by the operator, so a project cannot name or remove it",
            hint="build FROM it, or snapshot a sandbox of it, to get one of your own",
        )


class SnapshotTable:
    """Names, cache keys, searches and listings are the caller's. `get` is for IDs that the node has."""

    def __init__(self, db: sqlite3.Connection, chains: ChainTable) -> None:
        self._db = db
        self._chains = chains
        # Told of each snapshot that users come to see or cease to, or whose names change.
        self.on_change = Observers[[str]]()

    def add(
        self,
        snapshot: Snapshot,
        *,
        predecessor: str | None = None,
        cache_key: str | None = None,
        owner: str | None = None,
    ) -> None:
        manifest = snapshot.manifest
        columns = (
            manifest.id,
            snapshot.kind,
            manifest.created.timestamp(),
            snapshot.sandbox_id,
            snapshot.source,
        )
        self._db.execute(
            "INSERT INTO snapshots VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                *columns,
                snapshot.durable,
                snapshot.size,
                predecessor,
                cache_key and _own_key(cache_key),
                owner,
                without_layers(manifest),
                snapshot.project,
            ),
        )
        self._chains.add(manifest.id, layers_of(manifest))
        if snapshot.kind in ("template", "snapshot"):
            self.on_change.notify(manifest.id)

    def rewrite(self, manifest: Manifest) -> None:
        """Replace a manifest by one that describes the same state, as after a merge of its layers."""
        if self._set_manifest(manifest):
            self._chains.replace(manifest.id, layers_of(manifest))

    def _set_manifest(self, manifest: Manifest) -> bool:
        change = "UPDATE snapshots SET manifest = ? WHERE id = ?"
        return bool(self._db.execute(change, (without_layers(manifest), manifest.id)).rowcount)

    def _select(self, clause: str, *values: object) -> list[Snapshot]:
        columns = "id, manifest, kind, project, sandbox_id, source, durable, size"
        query = f"SELECT {columns} FROM snapshots WHERE {clause}"
        return [
            Snapshot(
                manifest=_manifest_of(kind, manifest, *self._chains.of(id_)),
                kind=kind,
                project=project,
                names=_as_shown(
                    self._column("SELECT name FROM names WHERE snapshot = ? ORDER BY rowid", id_)
                ),
                sandbox_id=sandbox_id,
                source=source,
                durable=durable,
                size=size,
            )
            for id_, manifest, kind, project, sandbox_id, source, durable, size in self._db.execute(
                query, values
            ).fetchall()
        ]

    def _first(self, clause: str, *values: object) -> Snapshot | None:
        return next(iter(self._select(f"{clause} LIMIT 1", *values)), None)

    def _column(self, query: str, *values: object) -> list[str]:
        return [row[0] for row in self._db.execute(query, values)]

    def get(self, snapshot_id: str) -> Snapshot | None:
        return self._first("id = ?", snapshot_id)

    def seen(self, snapshot_id: str) -> Snapshot | None:
        """Like `get`, for an ID that comes from the caller."""
        found = self.get(snapshot_id)
        return found if found and is_seen(found) else None

    def shared_names(self) -> dict[str, str]:
        """Return the ID for each name that the operator shares with the caller."""
        query = "SELECT name, snapshot FROM names WHERE name = ?1 OR (name > ?1 || ':' AND name < ?1 || ';')"
        rows = (row for name in current_caller().shared for row in self._db.execute(query, (name,)))
        return {name: snapshot_id for name, snapshot_id in rows if is_shared(name)}

    def _seen(self) -> str:
        shared = ", ".join(map(literal, self.shared_names().values()))
        return f"({of_caller()} OR id IN ({shared}))" if shared else of_caller()

    def exists(self, snapshot_id: str) -> bool:
        return bool(self._column("SELECT id FROM snapshots WHERE id = ?", snapshot_id))

    def visible_ids(self) -> list[str]:
        return self._column(f"SELECT id FROM snapshots WHERE {_VISIBLE}")

    def expiring(self) -> list[str]:
        has_expiry = "json_extract(manifest, '$.expires_at') IS NOT NULL"
        return self._column(f"SELECT id FROM snapshots WHERE kind = 'snapshot' AND {has_expiry}")

    def ids_by_name(self) -> dict[str, str]:
        return dict(self._db.execute("SELECT name, snapshot FROM names"))

    def cache_key(self, snapshot_id: str) -> str | None:
        return next(iter(self._column("SELECT cache_key FROM snapshots WHERE id = ?", snapshot_id)), None)

    def set_cache_key(self, snapshot_id: str, key: str) -> None:
        self._db.execute("UPDATE snapshots SET cache_key = ? WHERE id = ?", (key, snapshot_id))

    def named(self, name: str) -> Snapshot | None:
        """A project's own name comes before a shared one."""
        clause = "id = (SELECT snapshot FROM names WHERE name = ?)"
        return self._first(clause, qualified(name)) or (
            self._first(clause, name) if is_shared(name) else None
        )

    def called(self, name: str) -> Snapshot | None:
        """Like `named`, but `app` also finds what Docker's clients have named `app:latest`."""
        return self.named(name) or next(filter(None, map(self.named, spellings(name)[1:])), None)

    def pinned(self, reference: str) -> Snapshot | None:
        """NAME:ID stands for the user's snapshot of that ID, whichever one has the name by now."""
        name, _, snapshot_id = reference.rpartition(":")
        found = self.seen(snapshot_id) if name and not self.named(reference) else None
        return found if found and found.kind == "snapshot" else None

    def find(self, reference: str) -> Snapshot | None:
        """Find a template or a snapshot by its name, its ID or a unique prefix of the ID."""
        return self.called(reference) or self.pinned(reference) or self.with_prefix(reference)

    def with_prefix(self, prefix: str) -> Snapshot | None:
        """It may be that of the long ID which Docker's clients show."""
        visible = f"(SELECT id FROM snapshots WHERE +{_VISIBLE} AND {self._seen()})"
        found = id_with_prefix(self._db, visible, shortened(prefix.removeprefix("sha256:")), "snapshot")
        return self.get(found) if found else None

    def cached(self, key: str) -> Snapshot | None:
        return self._first("cache_key = ?", _own_key(key))

    def release_key(self, key: str) -> None:
        self._db.execute("UPDATE snapshots SET cache_key = NULL WHERE cache_key = ?", (_own_key(key),))

    def pulled_from(self, source: str, architecture: Architecture | None = None) -> Snapshot | None:
        """Only the caller's own: another's keys may have opened the source, or led to another server."""
        fits = "(?2 IS NULL OR ?2 = ifnull(json_extract(manifest, '$.architecture'), 'amd64'))"
        clause = f"source = ?1 AND source != '' AND +project = ?3 AND +{_VISIBLE} AND {fits}"
        return self._first(f"{clause} ORDER BY created DESC", source, architecture, current_project())

    def names_under(self, prefix: str) -> list[str]:
        own = self._column(
            "SELECT name FROM names WHERE name >= ?1 AND name < ?1 || x'ff'", qualified(prefix)
        )
        return [*map(shown, own)] or [name for name in self.shared_names() if name.startswith(prefix)]

    def all_names(self) -> list[str]:
        own = self._column(f"SELECT name FROM names JOIN snapshots ON id = snapshot WHERE {of_caller()}")
        return sorted({*_as_shown(own), *self.shared_names()})

    def newest_first(
        self, kinds: Iterable[SnapshotKind], *, before: tuple[datetime, str] | None = None
    ) -> Iterator[Snapshot]:
        """Read a page at a time, so that a caller who stops early pays only for what it took."""
        kinds = list(kinds)
        marks = ", ".join("?" * len(kinds))
        clause = f"kind IN ({marks}) AND {self._seen()} AND (created, id) < (?, ?)"
        clause += " ORDER BY created DESC, id DESC"
        cursor = (before[0].timestamp(), before[1]) if before else (float("inf"), "")
        while page := self._select(f"{clause} LIMIT {_PAGE}", *kinds, *cursor):
            yield from page
            cursor = (page[-1].manifest.created.timestamp(), page[-1].id)

    def set_name(self, name: str, snapshot_id: str) -> None:
        if current_project() and (snapshot := self.get(snapshot_id)):
            check_is_own(snapshot)
        self._db.execute("REPLACE INTO names VALUES (?, ?)", (qualified(name), snapshot_id))
        self.on_change.notify(snapshot_id)

    def remove_name(self, name: str) -> None:
        for snapshot_id in self._column(
            "DELETE FROM names WHERE name = ? RETURNING snapshot", qualified(name)
        ):
            self.on_change.notify(snapshot_id)

    def reveal(self, snapshot_id: str, kind: SnapshotKind, source: str) -> None:
        self._db.execute(
            "UPDATE snapshots SET kind = ?, source = ? WHERE id = ?", (kind, source, snapshot_id)
        )
        self.on_change.notify(snapshot_id)

    def hide(self, snapshot_id: str) -> list[str]:
        """Make a snapshot, and those cached for it, internal. Return their IDs."""
        if snapshot := self.get(snapshot_id):
            check_is_own(snapshot)
            # So a template stays its sandboxes' origin, and a snapshot that is pulled again does not expire.
            self._set_manifest(snapshot.manifest.model_copy(update={"expires_at": None}))
        self._db.execute("DELETE FROM names WHERE snapshot = ?", (snapshot_id,))
        self.on_change.notify(snapshot_id)
        change = "UPDATE snapshots SET kind = 'internal', cache_key = NULL, owner = NULL"
        return self._column(f"{change} WHERE id = ?1 OR owner = ?1 RETURNING id", snapshot_id)

    def unsynced(self) -> list[Snapshot]:
        """In the order of their commits, which their times need not have."""
        return self._select("NOT durable ORDER BY +rowid")

    def predecessor(self, snapshot_id: str) -> str | None:
        query = "SELECT predecessor FROM snapshots WHERE id = ? AND predecessor IS NOT NULL"
        return next(iter(self._column(query, snapshot_id)), None)

    def mark_durable(self, snapshot_id: str) -> str | None:
        """Return the predecessor, which this snapshot no longer needs."""
        predecessor = self.predecessor(snapshot_id)
        self._db.execute("UPDATE snapshots SET durable = 1, predecessor = NULL WHERE id = ?", (snapshot_id,))
        return predecessor

    def unused(self) -> list[str]:
        return self._column(f"SELECT id FROM snapshots WHERE {_UNUSED}")

    def delete_if_unused(self, snapshot_id: str) -> list[str]:
        """Delete an internal snapshot that nothing needs. Return the layers that it may have had alone."""
        if not self._column(f"SELECT id FROM snapshots WHERE id = ? AND {_UNUSED}", snapshot_id):
            return []
        layers = self._chains.replace(snapshot_id, [])
        self._db.execute("DELETE FROM snapshots WHERE id = ?", (snapshot_id,))
        return layers

    def sources_with(self, layer: str) -> set[str]:
        """Return where the snapshots that have a layer were pulled from."""
        query = (
            f"{USERS} SELECT DISTINCT source FROM users CROSS JOIN snapshots USING (id) WHERE source != ''"
        )
        return set(self._column(query, layer))

    def template_has(self, layer: str) -> bool:
        lasting = (
            f"+kind IN ('template', 'cached') AND ifnull(cache_key, '') NOT GLOB '{CACHE_MOUNT_PREFIX}*'"
        )
        query = f"{USERS} SELECT id FROM users CROSS JOIN snapshots USING (id) WHERE {lasting} LIMIT 1"
        return bool(self._column(query, layer))

    def layers_of_project(self) -> tuple[set[str], set[str], set[str]]:
        """Return the layers of the caller's visible snapshots, of its hidden ones, and of shared ones."""
        own = f"SELECT id FROM snapshots WHERE {of_caller()} AND"
        sandboxes = (
            f"SELECT {column} FROM sandboxes WHERE {of_caller()}" for column in ("snapshot", "salvage")
        )
        shared = self._layers_of(", ".join(map(literal, self.shared_names().values())))
        visible = self._layers_of(f"{own} {_VISIBLE}")
        hidden = self._layers_of(" UNION ".join([f"{own} kind = 'cached'", *sandboxes]))
        return visible, hidden, shared

    def _layers_of(self, snapshots: str) -> set[str]:
        query = f"""WITH RECURSIVE used (link) AS (
                SELECT top FROM chains WHERE snapshot IN ({snapshots})
                UNION SELECT below FROM used JOIN links ON id = link
            ) SELECT layer FROM used JOIN links ON id = link"""
        return set(self._column(query))

    def count_by_kind(self) -> dict[str, int]:
        return dict(self._db.execute("SELECT kind, count(*) FROM snapshots GROUP BY kind"))

    def layer_kinds(self) -> list[tuple[str, str]]:
        """A volume's content counts as of the kind "volume"."""
        query = """WITH RECURSIVE used (link, kind) AS (
                SELECT top, iif(id IN (SELECT snapshot FROM volumes), 'volume', kind)
                FROM chains JOIN snapshots ON id = snapshot
                UNION SELECT below, kind FROM used JOIN links ON id = link
            ) SELECT layer, kind FROM used JOIN links ON id = link"""
        return self._db.execute(query).fetchall()
