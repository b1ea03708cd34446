"""Reading the whole catalog, to see that it agrees with itself."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from aenv_cli.registry.manifest import Manifest
from aenv_cli.runtime.catalog.volumes import Volume
from aenv_cli.runtime.records import Sandbox


@dataclass
class Audit:
    snapshots: int = 0
    layers: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def audit(path: Path) -> Audit:
    """It has its own connection and sees one moment, so it may run in a thread beside the node's work."""
    found = Audit()
    try:
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.executescript("PRAGMA query_only=ON; BEGIN")
            found.faults += [line for (line,) in db.execute("PRAGMA integrity_check") if line != "ok"]
            found.faults += [
                f"a row of {table} refers to one of {parent} that is gone"
                for table, _, parent, _ in db.execute("PRAGMA foreign_key_check")
            ]
            found.layers = [layer for (layer,) in db.execute("SELECT DISTINCT layer FROM links")]
            _audit_links(db, found)
            _audit_snapshots(db, found)
            _audit_sandboxes(db, found)
            _audit_volumes(db, found)
    except sqlite3.DatabaseError as error:
        found.faults.append(str(error))
    return found


def _audit_links(db: sqlite3.Connection, found: Audit) -> None:
    for (layer,) in db.execute("SELECT layer FROM links WHERE below >= id"):
        found.faults.append(f"the layers below layer {layer} are out of order")
    unused = """NOT EXISTS (SELECT 1 FROM links WHERE below = link.id)
        AND NOT EXISTS (SELECT 1 FROM chains WHERE top = link.id)"""
    for (layer,) in db.execute(f"SELECT layer FROM links AS link WHERE {unused}"):
        found.faults.append(f"layer {layer} is kept for no snapshot")


def _audit_snapshots(db: sqlite3.Connection, found: Audit) -> None:
    query = "SELECT id, manifest, (SELECT count(*) FROM chains WHERE snapshot = id) FROM snapshots"
    for snapshot_id, text, chains in db.execute(query):
        found.snapshots += 1
        try:
            if len(Manifest.model_validate_json(text).chains) != chains:
                found.faults.append(f"the layers kept for snapshot {snapshot_id} are not its manifest's")
        except ValidationError:
            found.faults.append(f"the manifest of snapshot {snapshot_id} cannot be read")


def _audit_sandboxes(db: sqlite3.Connection, found: Audit) -> None:
    for sandbox_id, *columns, text in db.execute(
        "SELECT id, state, snapshot, salvage, record FROM sandboxes"
    ):
        try:
            sandbox = Sandbox.model_validate_json(text)
        except ValidationError:
            found.faults.append(f"the record of sandbox {sandbox_id} cannot be read")
            continue
        if columns != [sandbox.state, sandbox.snapshot_id, sandbox.salvage_id]:
            found.faults.append(f"the record of sandbox {sandbox_id} disagrees with its index")


def _audit_volumes(db: sqlite3.Connection, found: Audit) -> None:
    for key, snapshot_id, text in db.execute("SELECT name, ifnull(snapshot, ''), record FROM volumes"):
        try:
            volume = Volume.model_validate_json(text)
        except ValidationError:
            found.faults.append(f"the record of volume {key} cannot be read")
            continue
        if (key, snapshot_id) != (volume.key, volume.snapshot_id):
            found.faults.append(f"the record of volume {key} disagrees with its index")
