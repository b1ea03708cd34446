"""Sends each request to the next node. As a pytest plugin, it puts a cluster under the SDKs' tests."""

import asyncio
import itertools
import os
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from tests.cluster.harness import API_KEY
from tests.support import sdks
from tests.support.node import ScratchNode, Served


async def _pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


@contextmanager
def rotating(urls: list[str]) -> Iterator[str]:
    """Yield a URL on loopback. Each connection to it carries one request."""
    nodes = itertools.cycle(map(urlsplit, urls))

    async def relay(reader, writer):
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            head, node = await reader.readuntil(b"\r\n\r\n"), next(nodes)
            if b"\r\nupgrade:" not in head.lower():
                lines = [
                    line for line in head.split(b"\r\n")[:-2] if not line.lower().startswith(b"connection:")
                ]
                head = b"\r\n".join([*lines, b"connection: close", b"", b""])
            upstream = await asyncio.open_connection(node.hostname, node.port)
            upstream[1].write(head)
            await asyncio.gather(_pipe(reader, upstream[1]), _pipe(upstream[0], writer))

    with asyncio.Runner() as runner:
        done = asyncio.Event()
        server = runner.run(asyncio.start_server(relay, "127.0.0.1", 0, limit=1 << 20))
        thread = threading.Thread(target=lambda: runner.get_loop().run_until_complete(done.wait()))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            runner.get_loop().call_soon_threadsafe(done.set)
            thread.join()
            server.close()


@contextmanager
def _cluster_as_server(root: Path, env=None, *, template: str = "") -> Iterator[sdks.LiveServer]:
    """The cluster makes a built-in template at its first use."""
    served = Served(os.environ["CLUSTER_URL"], API_KEY, None)
    os.environ.update(served.e2b_env)
    options = {"base_url": served.url, "timeout": 280, "trust_env": False}
    with httpx.Client(headers={"X-API-Key": API_KEY}, **options) as api, httpx.Client(**options) as anyone:
        yield sdks.LiveServer(ScratchNode(root, served.aenv_env), served, api, anyone)


def pytest_load_initial_conftests():
    sdks.live_server = _cluster_as_server
