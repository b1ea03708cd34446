"""What HTTP and WebSocket forwarding share: the connection to the guest's port, and which headers cross."""

import asyncio
import re
import ssl
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, closing, suppress

from pydantic import JsonValue
from starlette.types import Scope

from aenv_cli.errors import AenvError
from aenv_cli.runtime.agent import GuestFileError, PortClosed, PortStream
from aenv_cli.runtime.machine.guest import Guest
from aenv_cli.runtime.records import Sandbox, is_token
from aenv_cli.runtime.templates.interpreter import VARIABLES_HEADER
from aenv_cli.runtime.tenancy import is_key
from aenv_cli.server.auth import same_secret
from aenv_cli.server.traffic.targets import ID_HEADERS, PORT_HEADERS
from aenv_cli.server.traffic.tls import TlsStream

HeaderList = list[tuple[bytes, bytes]]

PORT_WAIT_SECONDS = 3
_DIAL_INTERVAL = 0.1
TRAFFIC_TOKEN = b"e2b-traffic-access-token"
_OURS = {*ID_HEADERS, *PORT_HEADERS, TRAFFIC_TOKEN, VARIABLES_HEADER, b"host", b"expect"}
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
    *(b"te", b"trailer", b"transfer-encoding", b"upgrade"),
}
# In /proc/net: 127.x.x.x, also in its IPv6 form, and ::1.
_LOOPBACK = rb"(?:(?:0{16}FFFF0000)?[0-9A-F]{6}7F|0{24}01000000)"


class BadGateway(AenvError):
    code, status = "bad_gateway", 502


def _setting(sandbox: Sandbox, name: str) -> JsonValue:
    network = sandbox.options.extra.get("network")
    return network.get(name) if isinstance(network, dict) else None


def host_mask(sandbox: Sandbox, port: int) -> str:
    return str(_setting(sandbox, "maskRequestHost") or "").replace("${PORT}", str(port))


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> HeaderList:
    """Drop the headers that describe one hop. Names are in lower case."""
    headers = list(headers)
    named = b",".join(value for name, value in headers if name == b"connection").lower().split(b",")
    dropped = _HOP_BY_HOP | {name.strip() for name in named} - {b"content-length"}
    if any(name == b"transfer-encoding" for name, _ in headers):
        dropped.add(b"content-length")
    return [(name, value) for name, value in headers if name not in dropped]


def headers_for_guest(scope: Scope, sandbox: Sandbox, port: int, api_key: str) -> HeaderList:
    """Our secrets stay outside. An application's own X-API-Key or Authorization passes."""

    def is_secret(value: str) -> bool:
        value = value.removeprefix("Bearer ")
        own = (api_key, sandbox.access_token, sandbox.traffic_token)
        return is_token(value) or is_key(value) or any(same_secret(value, one) for one in own)

    headers = [
        (name, value)
        for name, value in end_to_end(scope["headers"])
        if name not in _OURS and not is_secret(value.decode("latin-1"))
    ]
    host = dict(scope["headers"]).get(b"host") or b"localhost:%d" % port
    mask = host_mask(sandbox, port)
    forwarded = {b"x-forwarded-proto": b"https" if scope["scheme"] in ("https", "wss") else b"http"}
    if mask:
        forwarded[b"x-forwarded-host"] = host
    given = dict(headers)
    return [
        (b"host", mask.encode() or host),
        *headers,
        *(one for one in forwarded.items() if one[0] not in given),
    ]


def request_target(scope: Scope) -> bytes:
    target: bytes = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    return target


async def listening_ports(guest: Guest, address: bytes = rb"[0-9A-F]+") -> set[int]:
    listener, ports = re.compile(rb": %b:([0-9A-F]{4}) [0-9A-F:]+ 0A " % address), set[int]()
    for table in ("tcp", "tcp6"):
        with suppress(GuestFileError):  # A kernel may lack IPv6.
            rows = await guest.agent.files.read(f"/proc/net/{table}")
            ports.update(int(port, 16) for port in listener.findall(rows))
    return ports


def _not_open(port: int, hint: str | None) -> BadGateway:
    # The SDKs look for these words.
    return BadGateway(f"The sandbox is running, but the port is not open: {port}", hint=hint)


async def _dial_patiently(guest: Guest, port: int) -> PortStream:
    """A request often follows right on the command that starts its server."""
    deadline = time.monotonic() + PORT_WAIT_SECONDS
    while True:
        try:
            return await guest.agent.dial_port(port)
        except PortClosed as error:
            if time.monotonic() > deadline:
                raise _not_open(port, error.hint) from None
        await asyncio.sleep(_DIAL_INTERVAL)


@asynccontextmanager
async def dial(guest: Guest, sandbox: Sandbox, port: int) -> AsyncIterator[PortStream]:
    with closing(await _dial_patiently(guest, port)) as stream:
        hides_loopback = _setting(sandbox, "exposeLocalhostPorts") is False
        if hides_loopback and port in await listening_ports(guest, _LOOPBACK):
            raise _not_open(port, "it listens on loopback, and exposeLocalhostPorts is false")
        https_ports = _setting(sandbox, "httpsPorts")
        is_https = isinstance(https_ports, list) and port in https_ports
        yield await _secured(stream, port) if is_https else stream


async def _secured(stream: PortStream, port: int) -> PortStream:
    secured = TlsStream(stream)
    try:
        await secured.shake_hands()
    except (ssl.SSLError, PortClosed):
        raise BadGateway(f"port {port} does not answer in TLS", hint="it is listed in httpsPorts") from None
    return secured
