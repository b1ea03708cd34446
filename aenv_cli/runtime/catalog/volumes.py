"""The catalog's volumes, and the sandboxes that mount them."""

import sqlite3
from datetime import datetime
from typing import Literal

from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.records import NamedRecord

# A block volume is a disk of its own. A folder is one on the host, which its sandboxes share live.
VolumeKind = Literal["block", "folder"]
VolumeMode = Literal["exclusive", "ro"]


class Volume(NamedRecord):
    version: Literal[1] = 1
    kind: VolumeKind
    created_at: datetime
    labels: dict[str, str] = {}
    # Counts its changes and its claims, so that a change which rests on an older reading fails.
    revision: int = 0
    # What opens a folder's content over HTTP, and the node that has it.
    token: str = ""
    node: str = ""

    mode: VolumeMode = "exclusive"
    size_mb: int = 0
    # Whether it was made empty, and no machine has had it since.
    is_blank: bool = False
    # The image, the URL or the volume that it began as.
    source: str = ""
    # The ID of the volume that its line of copies began with.
    origin: str = ""
    # The internal snapshot whose disk is its content. A fork's copy has none until its writer has let go.
    snapshot_id: str = ""
    # The sandbox whose drive may be newer than that, if the drive has this lease. Each writer gets a new one.
    writer: str = ""
    lease: str = ""
    # The sandbox for whose fork or start the node made this copy, and when its last sandbox went.
    made_for: str = ""
    unused_since: datetime | None = None


class Claim(Record):
    """A sandbox's mount of a volume. It is written before the sandbox's record, so it may stand for none."""

    sandbox_id: str
    read_only: bool
    # In a cluster, the node that wrote it.
    node: str = ""


class VolumeTable:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def _select(self, clause: str, *values: object) -> list[Volume]:
        rows = self._db.execute(f"SELECT record FROM volumes WHERE {clause}", values)
        return [Volume.model_validate_json(record) for (record,) in rows]

    def get(self, volume_id: str) -> Volume | None:
        return next(iter(self._select("id = ?", volume_id)), None)

    def named(self, key: str) -> Volume | None:
        return next(iter(self._select("name = ?", key)), None)

    def all(self) -> list[Volume]:
        return self._select("true ORDER BY name")

    def put(self, volume: Volume) -> None:
        self._db.execute(
            """INSERT INTO volumes VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT (id) DO UPDATE SET name = ?2, snapshot = ?3, record = ?4""",
            (volume.id, volume.key, volume.snapshot_id or None, volume.model_dump_json()),
        )

    def delete(self, volume_id: str) -> None:
        self._db.execute("DELETE FROM volumes WHERE id = ?", (volume_id,))

    def based_on(self, snapshot_id: str) -> list[Volume]:
        return self._select("snapshot = ?", snapshot_id)

    def claims(self, volume_id: str) -> list[Claim]:
        rows = self._db.execute("SELECT record FROM volume_claims WHERE volume = ?", (volume_id,))
        return [Claim.model_validate_json(record) for (record,) in rows]

    def put_claim(self, volume_id: str, claim: Claim) -> None:
        row = (volume_id, claim.sandbox_id, claim.model_dump_json())
        self._db.execute("REPLACE INTO volume_claims VALUES (?, ?, ?)", row)

    def delete_claim(self, volume_id: str, sandbox_id: str) -> None:
        self._db.execute(
            "DELETE FROM volume_claims WHERE volume = ? AND sandbox = ?", (volume_id, sandbox_id)
        )
