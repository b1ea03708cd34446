"""One connection of a guest, from its first bytes to its end."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Collection
from contextlib import suppress
from ipaddress import IPv4Address

from aenv_cli.runtime.network.journal import Outcome, Visit
from aenv_cli.runtime.network.proxy.commons import context_toward_server
from aenv_cli.runtime.network.proxy.dialing import dial, secure
from aenv_cli.runtime.network.proxy.editor import Editor
from aenv_cli.runtime.network.proxy.greeting import OTHER, offers_http2, read_greeting, readable
from aenv_cli.runtime.network.proxy.http1 import Http1
from aenv_cli.runtime.network.proxy.http2 import Http2
from aenv_cli.runtime.network.proxy.refusal import Refusal
from aenv_cli.runtime.network.proxy.relay import End, relay, reset_at_close
from aenv_cli.runtime.network.proxy.tenant import Route, Tenant
from aenv_cli.runtime.network.rules import WEB_PORTS

_SO_ORIGINAL_DST = 80
# How long a client may be silent before the server is asked whether it speaks first, as with MySQL or SMTP.
_SILENCE_SECONDS, _WEB_SILENCE_SECONDS = 0.1, 30.0
_GREETING_SECONDS = 5
# A guest that reads slowly must get the end of an answer, long after the server has closed.
_FLUSH_SECONDS = 3600
_ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"
_H1, _H2 = "http/1.1", "h2"


class Connection:
    def __init__(self, tenant: Tenant, accepted: socket.socket) -> None:
        self._tenant, self._socket, self._socks = tenant, accepted, tenant.socks
        target = accepted.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
        self._address, self._port = IPv4Address(target[4:8]), int.from_bytes(target[2:4])
        self._greeting = OTHER
        self._route: Route | None = None
        self._guest: End | None = None
        self._server: End | None = None

    def is_in_order(self, opened: Collection[IPv4Address]) -> bool:
        """Whether the tenant's new rules would treat it as the old ones did."""
        try:
            route = self._tenant.route(self._greeting, self._address, self._port)
        except Refusal:
            return False
        is_the_same = route == self._route and self._tenant.socks == self._socks
        return is_the_same and (route != "learnt" or self._address in opened)

    async def serve(self) -> None:
        """The caller closes it afterwards."""
        with suppress(OSError):
            try:
                await self._serve()
            except Refusal as refusal:
                self._note_refusal(refusal)
                await self._turn_away(refusal)

    def close(self) -> None:
        for end in (self._guest, self._server):
            if end:
                end.reset()
        if not self._guest:
            reset_at_close(self._socket)
            self._socket.close()

    def note(self, outcome: Outcome, detail: str = "", name: str = "") -> None:
        protocol = self._greeting.protocol if self._greeting.protocol in ("tls", "http") else "tcp"
        address = str(self._address)
        name = name or self._greeting.name
        visit = Visit("connection", outcome, "" if name == address else name, address, self._port, protocol)
        self._tenant.journal.add(visit._replace(detail=detail))

    def _note_refusal(self, refusal: Refusal) -> None:
        self.note(refusal.outcome, str(refusal), refusal.name)

    async def _serve(self) -> None:
        if await self._guest_speaks_first():
            self._greeting = await read_greeting(self._socket, _GREETING_SECONDS)
        greeting = self._greeting
        self._route = route = self._tenant.route(greeting, self._address, self._port)
        name = greeting.name if route in ("named", "ruled") else ""
        # Made first, since a missing secret can still be explained to the guest in any version of HTTP.
        editor = Editor(self._tenant, greeting.name, is_ruled=route == "ruled")
        if self._server and name:
            self._server.reset()
        if name or not self._server:
            self._server = await dial(self._tenant, name, self._address, self._port)
        server, speech = self._server, _H1 if greeting.protocol == "http" and route != "open" else ""
        if route == "ruled" and greeting.protocol == "tls":
            speech = await self._secure_server(server)
            guest = await self._accept(self._tenant.commons.context_toward_guest(name, speech))
        else:
            guest = await self._accept()
        self.note("allowed", "by its rule" if route == "ruled" else "")
        if speech:
            await self._relay_requests(guest, server, speech, editor)
        else:
            await relay(guest, server, server.write, guest.write)

    async def _guest_speaks_first(self) -> bool:
        with suppress(TimeoutError):
            seconds = _WEB_SILENCE_SECONDS if self._port in WEB_PORTS else _SILENCE_SECONDS
            await asyncio.wait_for(readable(self._socket), seconds)
            return True
        self._route = self._tenant.route(OTHER, self._address, self._port)
        self._server = await dial(self._tenant, "", self._address, self._port)
        guest, server = asyncio.create_task(readable(self._socket)), asyncio.create_task(self._server.heard())
        try:
            done, _ = await asyncio.wait([guest, server], return_when=asyncio.FIRST_COMPLETED)
            return guest in done
        finally:
            guest.cancel()
            server.cancel()
            await asyncio.wait([guest, server])

    async def _secure_server(self, server: End) -> str:
        """Return the version of HTTP that both ends speak."""
        name = self._greeting.name
        has_http2 = offers_http2(self._greeting, self._tenant.commons.context_toward_guest(name, _H2))
        await secure(server, context_toward_server((_H2, _H1) if has_http2 else (_H1,)), name)
        return server.transport.get_extra_info("ssl_object").selected_alpn_protocol() or _H1

    async def _accept(self, context: ssl.SSLContext | None = None) -> End:
        # The transport gets a descriptor of its own, since a failed handshake closes that.
        loop, own, guest = asyncio.get_running_loop(), self._socket.dup(), End()
        try:
            await loop.connect_accepted_socket(
                lambda: guest, own, ssl=context, ssl_shutdown_timeout=_FLUSH_SECONDS if context else None
            )
        except OSError:
            self.note(
                "failed", "the guest ended the handshake, perhaps for not trusting the node's authority"
            )
            raise
        self._socket.close()
        self._guest = guest
        return guest

    async def _relay_requests(self, guest: End, server: End, speech: str, editor: Editor) -> None:
        http = Http2(editor, server.write) if speech == _H2 else Http1(editor, server.write)

        def guarded(take: Callable[[bytes], None], data: bytes) -> None:
            try:
                take(data)
            except Refusal as refusal:
                self._note_refusal(refusal)
                if speech == _H1:
                    guest.write(refusal.as_response())
                    guest.transport.close()
                server.reset()

        def upward(data: bytes) -> None:
            if not server.transport.is_closing():
                guarded(http.upward, data)

        def downward(data: bytes) -> None:
            guest.write(data)
            guarded(http.downward, data)

        await relay(guest, server, upward, downward)

    async def _turn_away(self, refusal: Refusal) -> None:
        """Say why, where the protocol has a way to."""
        greeting = self._greeting
        if greeting.protocol not in ("tls", "http"):
            return
        context = None
        if greeting.protocol == "tls" and self._route == "ruled":
            with suppress(Refusal):
                context = self._tenant.commons.context_toward_guest(greeting.name, _H1)
        async with asyncio.timeout(_WEB_SILENCE_SECONDS):
            guest = await self._accept(context)
            await guest.heard()
            guest.write(refusal.as_response() if context or greeting.protocol == "http" else _ACCESS_DENIED)
            guest.transport.close()
            await guest.closed.wait()
