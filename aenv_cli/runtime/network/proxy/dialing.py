"""The proxy's own connections. They leave through the sandbox's slot, so the node's policy holds for them."""

import asyncio
import os
import socket
import ssl
from contextlib import suppress
from ipaddress import IPv4Address

from aenv_cli.runtime.network import kernel
from aenv_cli.runtime.network.addresses import CLOSED_RANGES, GATEWAY
from aenv_cli.runtime.network.proxy.commons import context_toward_server
from aenv_cli.runtime.network.proxy.refusal import Failure, Refusal
from aenv_cli.runtime.network.proxy.relay import End
from aenv_cli.runtime.network.proxy.tenant import Tenant, is_within
from aenv_cli.runtime.network.proxy_rules import Socks
from aenv_cli.runtime.network.rulesets import PROXY_MARK

CONNECT_SECONDS = 30
_ADDRESS_SECONDS = 5
_MOST_ADDRESSES = 4
# RFC 1928.
_SOCKS5, _NO_LOGIN, _LOGIN, _CONNECT = b"\x05", b"\x00", b"\x02", b"\x05\x01\x00"
_IPV4, _NAME, _IPV6 = 1, 3, 4


async def dial(tenant: Tenant, name: str, address: IPv4Address, port: int) -> End:
    """Connect to what `name` stands for, or without one to the address that the guest has chosen."""
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            # What the operator has opened in a private range is not the SOCKS server's to reach.
            if tenant.socks and not is_within(address, CLOSED_RANGES):
                return await _through(tenant, tenant.socks, name or address, port)
            found = await tenant.commons.resolve(name) if name else [address]
            if tenant.socks:
                found = [one for one in found if is_within(one, CLOSED_RANGES)]
            if name and not (found := [one for one in found if tenant.permits(name, one)]):
                raise Refusal("the name leads to a denied address")
            return await _connect(tenant, sorted(found, key=lambda one: one != address), port)
    except TimeoutError:
        raise Failure("the server does not answer") from None


async def secure(end: End, context: ssl.SSLContext, name: str) -> None:
    """Go on in TLS, with a server that proves to be `name`."""
    try:
        transport = await asyncio.get_running_loop().start_tls(
            end.transport, end, context, server_hostname=name, ssl_handshake_timeout=CONNECT_SECONDS
        )
    except ssl.SSLCertVerificationError as error:
        raise Failure(f"the certificate of {name} is not trusted: {error.verify_message}") from None
    except OSError:
        raise Failure(f"{name} does not answer in TLS") from None
    assert transport
    end.transport = transport


async def _connect(tenant: Tenant, addresses: list[IPv4Address], port: int) -> End:
    *others, last = addresses[:_MOST_ADDRESSES]
    for address in others:
        with suppress(OSError):
            return await asyncio.wait_for(_connect_to(tenant, address, port), _ADDRESS_SECONDS)
    try:
        return await _connect_to(tenant, last, port)
    except OSError as error:
        kind = Refusal if is_within(last, CLOSED_RANGES) else Failure
        raise kind(f"cannot connect to {last}: {os.strerror(error.errno or 0)}") from None


async def _connect_to(tenant: Tenant, address: IPv4Address, port: int) -> End:
    loop = asyncio.get_running_loop()
    if str(address) == GATEWAY:
        address = tenant.commons.surroundings.host_address
    with kernel.inside(tenant.namespace):
        connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, PROXY_MARK)
        # The guest's own probes end at the proxy, and a NAT on the way forgets a silent connection.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        await loop.sock_connect(connection, (str(address), port))
        return (await loop.create_connection(End, sock=connection))[1]
    except BaseException:
        connection.close()
        raise


async def _through(tenant: Tenant, socks: Socks, target: str | IPv4Address, port: int) -> End:
    end = None
    try:
        try:
            addresses = [IPv4Address(socks.host)]
        except ValueError:
            addresses = await tenant.commons.resolve(socks.host)
        end = await _connect(tenant, addresses, socks.port)
        if socks.tls:
            await secure(end, context_toward_server((), socks.ca_cert), socks.server_name or socks.host)
        await _log_in(end, socks, tenant.commons.values.get(socks.sealed_password, ""))
        await _ask_for(end, target, port)
        return end
    except BaseException as error:
        if end:
            end.reset()
        if isinstance(error, Refusal | OSError):
            raise Failure(f"the SOCKS server fails: {error}") from None
        raise


async def _log_in(end: End, socks: Socks, password: str) -> None:
    methods = _NO_LOGIN + _LOGIN if socks.username else _NO_LOGIN
    end.write(_SOCKS5 + _counted(methods))
    version, method = await end.read(1), await end.read(1)
    if version != _SOCKS5 or method not in methods:
        raise Failure("it does not speak SOCKS5, or wants another kind of login")
    if method == _LOGIN:
        end.write(b"\x01" + _counted(socks.username.encode()) + _counted(password.encode()))
        if (await end.read(2))[1]:
            raise Failure("it refuses the login")


async def _ask_for(end: End, target: str | IPv4Address, port: int) -> None:
    kind, host = (_NAME, _counted(target.encode())) if isinstance(target, str) else (_IPV4, target.packed)
    end.write(_CONNECT + bytes([kind]) + host + port.to_bytes(2))
    _, code, _, kind = await end.read(4)
    if code:
        raise Failure(f"it does not connect (code {code})")
    await end.read(2 + ({_IPV4: 4, _IPV6: 16}.get(kind) or (await end.read(1))[0]))


def _counted(data: bytes) -> bytes:
    return bytes([len(data)]) + data
