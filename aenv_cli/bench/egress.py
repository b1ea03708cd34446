"""What the egress proxy costs: HTTPS from a guest to a server on this host, with and without a rule."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import certifi

from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import Rig, ScratchNode
from aenv_cli.client import Sandbox
from aenv_cli.runtime.network import HOST_NAME
from aenv_cli.runtime.network.proxy.authority import Authority

_HEADERS = {HOST_NAME: {"Authorization": "Bearer ${e2b.secrets.token}"}}
_PART = bytes(1 << 20)
# It prints the milliseconds of each small request, and the MiB/s of a download, all on one connection.
_CLIENT = """
import http.client, json, ssl, sys, time
host, port, requests, megabytes, authority, expected = sys.argv[1:]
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

small = [fetch(0) * 1000 for _ in range(10 + int(requests))][10:]
print(json.dumps([small, int(megabytes) / fetch(megabytes)]))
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


def _transfers(rig: Rig, node: ScratchNode, port: int, authority: str) -> list[Row]:
    sizes = ("20", "4") if rig.quick else ("200", "64")

    def measure(sandbox: Sandbox, *trust_and_status: str) -> tuple[list[float], float]:
        argv = ["python3", "-c", _CLIENT, HOST_NAME, str(port), *sizes, *trust_and_status]
        small, speed = json.loads(sandbox.exec(argv, check=True).text)
        return small, speed

    with node.start("base") as plain, node.start("base", headers=_HEADERS) as ruled:
        pairs = [(measure(ruled, "", "200"), measure(plain, authority, "203")) for _ in rig.rounds(5)]
    (ours, our_speeds), (direct, speeds) = (
        ([one for small, _ in side for one in small], [speed for _, speed in side])
        for side in zip(*pairs, strict=True)
    )
    return [
        Row(
            "An HTTPS request on an open connection, with a secret", "ms", ours, "direct", direct, at_most=1.1
        ),
        Row("An HTTPS download through the proxy", "MiB/s", our_speeds, "direct", speeds, at_least=0.5),
    ]


def _starts(rig: Rig, node: ScratchNode) -> list[Row]:
    plain, ruled, before = list[float](), list[float](), list[float]()
    with ExitStack() as stack:
        kinds = [(plain, node, None), (ruled, node, _HEADERS)]
        if rig.baseline:
            kinds.append((before, stack.enter_context(rig.node(rig.baseline, network="tap")), None))
        for _, one, _ in kinds:
            stack.enter_context(one.start())
        for _ in rig.rounds(20):
            for samples, one, headers in kinds:
                with timed(samples):
                    sandbox = one.start(headers=headers)
                sandbox.remove()
    rows = [Row("A start with a header rule", "ms", ruled, "without", plain)]
    if before:
        rows.append(Row("A start without the proxy", "ms", plain, "the other version", before, at_most=1.1))
    return rows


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
        return [*_transfers(rig, node, port, authority.certificate().decode()), *_starts(rig, node)]
