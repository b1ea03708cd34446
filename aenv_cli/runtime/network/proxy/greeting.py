"""Which host a connection is for, as its first bytes tell. They stay in the socket."""

import asyncio
import re
import socket
import ssl
from contextlib import suppress
from typing import Literal, NamedTuple

from aenv_cli.runtime.network.rules import domain_name

HEAD_LIMIT = 64 << 10

_TLS_HANDSHAKE = b"\x16"
_UNFINISHED_LINE = re.compile(rb"\s*[\w-]*(?:[ \t][^\n]*)?\r?")
_REQUEST_LINE = re.compile(rb"\s*(\S+)[ \t]+(\S)[^\n]*HTTP/(\d)[^\n]*\n", re.IGNORECASE)
_TEXT_LINE = re.compile(rb"[!-~][ -~]*\r?\n")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_HOST_HEADER = re.compile(rb"\nhost:([^\r\n]*)", re.IGNORECASE)
_PORT = re.compile(r":\d*\Z")


class Greeting(NamedTuple):
    # "text" begins with a line that no web server takes, as SSH does.
    protocol: Literal["tls", "http", "text", "other"]
    # Empty if it names no host. HTTP may have an address here.
    name: str = ""
    data: bytes = b""


OTHER = Greeting("other")


def host_of(authority: bytes) -> str:
    """The host in a Host header. Whatever is no domain comes back printable, and matches no rule."""
    text = _PORT.sub("", authority.strip(b" \t")[:300].decode("ascii", "backslashreplace"))
    return domain_name(text) or ascii(text)[1:-1]


async def readable(connection: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(connection.fileno())


async def read_greeting(connection: socket.socket, seconds: float) -> Greeting:
    """A client that has begun to speak has `seconds` to make itself clear."""
    data = b""
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while len(data) < HEAD_LIMIT:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, len(data) + 1)
                    await readable(connection)
                    before, data = data, connection.recv(HEAD_LIMIT, socket.MSG_PEEK)
                    if data == before:
                        break
                    if greeting := classify(data):
                        return greeting
    finally:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
    # Half a greeting must not pass for a protocol without names, since the other half may name any host.
    if data.startswith(_TLS_HANDSHAKE) or _REQUEST_LINE.match(data):
        raise ConnectionError("the greeting is incomplete")
    return OTHER


def classify(data: bytes) -> Greeting | None:
    """Return None while more is needed."""
    if data.startswith(_TLS_HANDSHAKE):
        return _client_hello(data)
    if line := _REQUEST_LINE.match(data):
        # Plain HTTP/2, and requests that are meant for a proxy, do not name the host that they go to.
        if line[3] != b"1" or line[2] not in b"/*":
            return OTHER
        if not (end := _END_OF_HEAD.search(data, line.end() - 1)):
            return None
        host = _HOST_HEADER.search(data, line.end() - 1, end.start())
        return Greeting("http", host_of(host[1]) if host else "")
    if _UNFINISHED_LINE.fullmatch(data):
        return None
    return Greeting("text") if _TEXT_LINE.match(data) else OTHER


def offers_http2(hello: Greeting, speaking_http2: ssl.SSLContext) -> bool:
    """`ssl` does not show what a client offers, only what a server would choose."""
    server = _fed(speaking_http2, hello.data)
    with suppress(ssl.SSLError):
        server.do_handshake()
    return server.selected_alpn_protocol() == "h2"


def _fed(context: ssl.SSLContext, data: bytes) -> ssl.SSLObject:
    incoming = ssl.MemoryBIO()
    incoming.write(data)
    return context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)


def _note_name(server: ssl.SSLObject | ssl.SSLSocket, name: str | None, _: object) -> int:
    vars(server)["asked_for"] = name or ""
    return ssl.ALERT_DESCRIPTION_HANDSHAKE_FAILURE


_PROBE = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_PROBE.minimum_version = ssl.TLSVersion.MINIMUM_SUPPORTED
_PROBE.set_ciphers("ALL:@SECLEVEL=0")
_PROBE.sni_callback = _note_name


def _client_hello(data: bytes) -> Greeting | None:
    """OpenSSL parses it, as far as the name."""
    server = _fed(_PROBE, data)
    try:
        server.do_handshake()
    except ssl.SSLWantReadError:
        return None
    except ssl.SSLError:
        pass
    return Greeting("tls", host_of(vars(server).get("asked_for", "").encode()), data)
