"""The nodes of a cluster. Each is named by its ID, a unique prefix of it, or its host's name."""

from typing import NamedTuple

from aenv_cli.client.connection import Connection
from aenv_cli.client.models import Json, Progress, error_of
from aenv_cli.errors import AenvError


class Drained(NamedTuple):
    node_id: str
    moved: int
    # Why sandboxes stayed. Each goes on as it was.
    failures: list[AenvError]


class Nodes:
    """Where the node may be left out, it is the one that the client talks to."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def list(self) -> list[Json]:
        rows: list[Json] = self._connection.call("GET", "/nodes")
        return rows

    def drain(
        self, node: str = "", *, until_restart: bool = False, progress: Progress | None = None
    ) -> Drained:
        """Keep new sandboxes away from a node, and move its own to the others."""
        done = self._connection.operate(
            "/nodes/drain", {"node": node}, {"untilRestart": until_restart}, progress
        )
        return Drained(done["nodeID"], done["moved"], [*map(error_of, done["failures"])])

    def uncordon(self, node: str = "") -> None:
        self._connection.call("POST", "/nodes/uncordon", {"node": node})

    def remove(self, node: str) -> None:
        """Forget a node that is gone for good, and the sandboxes that were lost with it."""
        self._connection.call("DELETE", "/nodes", {"node": node})
