"""This home's own node, whatever server the client is set to use."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from aenv_cli.client import launcher
from aenv_cli.client.connection import Connection, NoNode
from aenv_cli.client.models import Json, error_of
from aenv_cli.config import Home, Settings
from aenv_cli.errors import AenvError


def _connect(home: Home) -> "closing[Connection]":
    # Not the home's settings: a mistake in them must not keep anyone from stopping the node.
    return closing(Connection(home, Settings(), autostart=False))


def node_status(home: Home) -> Json | None:
    """Return None where no node runs."""
    try:
        with _connect(home) as connection:
            status: Json = connection.call("GET", "/node")
    except NoNode:
        return None
    return status


def has_leftovers(home: Home) -> bool:
    """Whether a node has ended without stopping its machines and its storage process."""
    return (home.run / "machines").exists()


def stop_node(home: Home) -> list[AenvError] | None:
    """Return once the node has exited, with the sandboxes that it could not pause; None if none ran."""
    with _connect(home) as connection, launcher.turn_to_start(home):
        if not launcher.settle(home):
            if not has_leftovers(home):
                return None
            launcher.start_on_turn(home, Settings.load(home))
        return _stop(connection, hand_over=False)


@contextmanager
def taking_over(home: Home) -> Iterator[None]:
    """End a background node without pausing its sandboxes, and let none start until the block ends."""
    with _connect(home) as connection, launcher.turn_to_start(home):
        if launcher.settle(home):
            _stop(connection, hand_over=True)
        yield


def _stop(connection: Connection, *, hand_over: bool) -> list[AenvError]:
    pid = connection.call("GET", "/node")["pid"]
    failures = connection.call("POST", "/node/stop", None, {"handOver": hand_over})["failures"]
    launcher.wait_for_exit(connection.home, pid)
    return [error_of(failure) for failure in failures]
