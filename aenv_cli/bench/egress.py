"""What the egress proxy costs: HTTPS from a guest to a server on this host, with and without a rule."""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import certifi

from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import Rig, ScratchNode
from aenv_cli.client import Process
from aenv_cli.errors import AenvError
from aenv_cli.runtime.network import HOST_NAME
from aenv_cli.runtime.network.proxy.authority import Authority

_Headers = dict[str, dict[str, str]]
_HEADERS = {HOST_NAME: {"Authorization": "Bearer ${e2b.secrets.token}"}}
# Between two starts, so that what one leaves to the background does not count against the next.
_REST = 0.2
_PART = bytes(1 << 20)
# For each line of its input, it makes requests of those MiB on one connection, and prints their seconds.
_CLIENT = """
import http.client, json, ssl, sys, time
host, port, authority, expected = sys.argv[1:]
context = ssl.create_default_context(cadata=authority or None)
connection = http.client.HTTPSConnection(host, int(port), context=context)

def fetch(size):
    began = time.perf_counter()
    connection.request("GET", f"/{size}")
    answer = connection.getresponse()
    while answer.read(1 << 20):
        pass
    assert answer.status == int(expected), answer.status
    return time.perf_counter() - began

for line in sys.stdin:
    print(json.dumps([fetch(size) for size in json.loads(line)]), flush=True)
"""


class _Handler(BaseHTTPRequestHandler):
    """It answers at once, so the proxy's share is larger here than with any real server."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        megabytes, status = int(self.path[1:]), 200 if "Authorization" in self.headers else 203
        self.wfile.write(b"HTTP/1.1 %d OK\r\nContent-Length: %d\r\n\r\n" % (status, megabytes << 20))
        for _ in range(megabytes):
            self.wfile.write(_PART)

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()


@contextmanager
def _server(authority: Authority) -> Iterator[int]:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.socket = authority.context_for(HOST_NAME, "http/1.1").wrap_socket(
            server.socket, server_side=True
        )
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def _seconds(client: Process, sizes: list[int]) -> list[float]:
    client.write(f"{sizes}\n".encode())
    said = b""
    while not said.endswith(b"]\n"):
        if not (output := client.read()):
            raise AenvError(f"the guest's HTTPS client has ended: {said.decode(errors='replace')}")
        said += output.data
    seconds: list[float] = json.loads(said)
    return seconds


def _transfers(rig: Rig, node: ScratchNode, port: int, authority: str) -> list[Row]:
    """The host's speed drifts, and emulated guests differ, by more than the proxy costs.

    So several pairs of guests are measured, and the two of a pair take short turns.
    """
    megabytes, argv = 4 if rig.quick else 16, ["python3", "-c", _CLIENT, HOST_NAME, str(port)]
    ours, our_speeds, direct, speeds = (list[float]() for _ in range(4))
    for _ in rig.rounds(10):
        with (
            node.start("base", headers=_HEADERS) as ruled,
            node.start("base") as plain,
            ruled.spawn([*argv, "", "200"], stdin=True) as proxied,
            plain.spawn([*argv, authority, "203"], stdin=True) as unproxied,
        ):
            for _ in rig.rounds(15):
                for client, samples in ((proxied, ours), (unproxied, direct)):
                    samples += [one * 1000 for one in _seconds(client, [0] * 25)[5:]]
            for client, samples in ((proxied, our_speeds), (unproxied, speeds)):
                samples += [megabytes / one for one in _seconds(client, [megabytes])]
    return [
        Row(
            "An HTTPS request on an open connection, with a secret", "ms", ours, "direct", direct, at_most=1.1
        ),
        Row("An HTTPS download through the proxy", "MiB/s", our_speeds, "direct", speeds, at_least=0.5),
    ]


def _time_starts(count: int, *kinds: tuple[list[float], ScratchNode, _Headers | None]) -> None:
    with ExitStack() as stack:
        for _, node, _ in kinds:
            stack.enter_context(node.start())
        for _ in range(count):
            for samples, node, headers in kinds:
                time.sleep(_REST)
                with timed(samples):
                    sandbox = node.start(headers=headers)
                sandbox.remove()


def _ruled_start(rig: Rig, node: ScratchNode) -> Row:
    plain, ruled = list[float](), list[float]()
    _time_starts(len(rig.rounds(20)), (plain, node, None), (ruled, node, _HEADERS))
    return Row("A start with a header rule", "ms", ruled, "without", plain)


def _plain_start(rig: Rig, baseline: Path) -> Row:
    """Two templates that booted alike can differ by a third in their starts, so each side has several."""
    plain, before = list[float](), list[float]()
    for _ in rig.rounds(6):
        with rig.node(network="tap") as ours, rig.node(baseline, network="tap") as theirs:
            _time_starts(len(rig.rounds(12)), (plain, ours, None), (before, theirs, None))
    return Row("A start without the proxy", "ms", plain, "the other version", before, at_most=1.1)


def run(rig: Rig) -> list[Row]:
    authority, trusted = Authority(os.urandom(32)), rig.folder / "authority.pem"
    trusted.write_bytes(Path(certifi.where()).read_bytes() + authority.certificate())
    with (
        _server(authority) as port,
        rig.node(network="tap", open_to_guests=(f"host:{port}",)) as node,
    ):
        # This starts the node, whose proxy verifies the server like any other.
        with patch.dict(os.environ, SSL_CERT_FILE=str(trusted)):
            node.client.secrets.create("token", "a token")
        rows = [*_transfers(rig, node, port, authority.certificate().decode()), _ruled_start(rig, node)]
    return [*rows, _plain_start(rig, rig.baseline)] if rig.baseline else rows
