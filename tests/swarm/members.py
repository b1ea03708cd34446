"""Storage code of several nodes in one process, each behind an HTTP server that stands for its node."""

import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from aenv_cli.overlaybd import Chain
from aenv_cli.registry.layers import LayerStore
from aenv_cli.runtime.storage.cache import DiskCache
from aenv_cli.runtime.storage.fetcher import Fetcher
from aenv_cli.runtime.storage.swarm.protocol import REQUEST, Peer, Read, Roster
from aenv_cli.runtime.storage.swarm.service import Swarm
from tests.registry.hosts import DISK_SIZE, Host
from tests.support.servers import Certificate, QuietHandler, http_server

MIB = 1 << 20
# Gets the handler and the honest reply, and answers in some other way.
Fault = Callable[[QuietHandler, bytes], None]


class Member(Host):
    def __init__(
        self, folder: Path, stack: ExitStack, cache_bytes: int = 256 * MIB, tls: Certificate | None = None
    ) -> None:
        super().__init__(folder, stack.enter_context(LayerStore(folder / "layers").lease()))
        self.id = folder.name
        self.cache = DiskCache(folder / "cache", cache_bytes)
        self.swarm = Swarm(self.layers, self.cache)
        self.fetcher = Fetcher(self.layers, self.remotes, self.cache, patience=1, swarm=self.swarm)
        # It befalls reads, and with `fails_all` every request.
        self.fault: Fault | None = None
        self.fails_all = False
        self.requests: list = []
        self.url = f"{'https' if tls else 'http'}://{stack.enter_context(http_server(self._handler(tls)))}/"
        stack.callback(self.swarm.update, Roster())

    def _handler(self, tls: Certificate | None) -> type[QuietHandler]:
        member = self

        class Handler(QuietHandler):
            def setup(self):
                if tls:
                    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                    context.load_cert_chain(tls.cert, tls.key)
                    self.request = context.wrap_socket(self.request, server_side=True)
                super().setup()

            def finish(self):
                super().finish()
                self.request.close()

            def do_POST(self):
                member.requests.append(request := REQUEST.validate_json(body := self.body()))
                if member.fault and (member.fails_all or isinstance(request, Read)):
                    member.fault(self, member.answer(body))
                else:
                    self.reply(200, member.answer(body))

        return Handler

    def answer(self, request: bytes) -> bytes:
        ours, theirs = socket.socketpair()
        threading.Thread(target=self.swarm.serve, args=(theirs,), daemon=True).start()
        with ours, ours.makefile("rb") as reply:
            ours.sendall(request)
            ours.shutdown(socket.SHUT_WR)
            return reply.read()

    @property
    def reads(self) -> int:
        return sum(isinstance(one, Read) for one in self.requests)

    def meet(self, members: list["Member"], store: str, authority: str = "") -> None:
        peers = {one.id: Peer(url=one.url, headers={}) for one in members if one is not self}
        self.swarm.update(Roster(node=self.id, store=store, peers=peers, authority=authority))

    def open(self, layer: str) -> Chain:
        return Chain([self.fetcher.open(layer)], DISK_SIZE)

    def slow_down_store(self, seconds: float) -> None:
        stream = self.remotes.stream

        def slowly(location):
            time.sleep(seconds)
            return stream(location)

        self.remotes.stream = slowly
