"""A sandbox's record of egress."""

from datetime import datetime
from typing import Literal, NamedTuple, Self

from aenv_cli.client.models import Json


class EgressEntry(NamedTuple):
    """Equal lookups or connections, with the times of the first and the last."""

    # A gap stands for what is not known, and its `detail` says why.
    kind: Literal["lookup", "connection", "gap"]
    outcome: Literal["allowed", "refused", "failed", "unknown"]
    name: str
    address: str
    port: int
    protocol: str
    detail: str
    times: int
    first_at: datetime
    last_at: datetime

    @classmethod
    def of(cls, row: Json) -> Self:
        times: Json = {f"{end}_at": datetime.fromisoformat(row[f"{end}At"]) for end in ("first", "last")}
        return cls(**{field: row[field] for field in cls._fields if field not in times}, **times)
