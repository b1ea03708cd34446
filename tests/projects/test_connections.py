"""Idle connections take no key, and must not lock the holders of keys out."""

import resource
import socket
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support.node import AENV, CHECKOUT, STAND_IN, scratch_node

OPEN_FILES = 256


def test_a_client_with_too_many_idle_connections_loses_its_own(tmp_path):
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 2 * OPEN_FILES
    with scratch_node(tmp_path / "home", STAND_IN) as node, ExitStack() as stack:
        node.use(["prlimit", f"--nofile={OPEN_FILES}", *AENV])
        served = node.serve(forked=False, env={"PYTHONPATH": str(CHECKOUT)})
        node.use(AENV)

        def connect(source: str) -> socket.socket:
            address = ("127.0.0.1", urlsplit(served.url).port)
            return stack.enter_context(socket.create_connection(address, 60, (source, 0)))

        def status(connection: socket.socket) -> bytes:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: node\r\n\r\n")
            return connection.recv(4096)[9:12]

        modest, leaked = connect("127.0.0.2"), []
        for number in range(OPEN_FILES + 50):
            leaked.append(connect("127.0.0.1"))
            if number % 2:  # Half of them have never asked for anything.
                assert status(leaked[-1]) == b"204"
        assert status(modest) == b"204"
        assert httpx.get(f"{served.url}/v2/sandboxes", headers={"X-API-Key": served.api_key}).json() == []
        with pytest.raises(ConnectionError):
            status(leaked[0]), status(leaked[0])
