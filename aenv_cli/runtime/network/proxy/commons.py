"""What the proxy's tenants share: the secrets, the TLS contexts, and the answers of the host's resolvers."""

import asyncio
import functools
import socket
import ssl
import time
from ipaddress import IPv4Address

import certifi

from aenv_cli.errors import AenvError
from aenv_cli.runtime.network.addresses import GATEWAY, HOST_NAME
from aenv_cli.runtime.network.proxy.protocol import Supplies, Surroundings
from aenv_cli.runtime.network.proxy.refusal import Failure
from aenv_cli.runtime.network.resolver import Resolver

_CACHED_NAMES = 1024
_ANSWER_SECONDS = 5
_DAY_SECONDS = 86400


class Commons:
    surroundings: Surroundings

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self._seed = b""
        self._answers: dict[str, tuple[float, list[IPv4Address]]] = {}

    def take(self, supplies: Supplies) -> None:
        self.values, self._seed = supplies.values, supplies.authority_seed

    def context_toward_guest(self, name: str, protocol: str) -> ssl.SSLContext:
        if not self._seed:
            raise Failure("the proxy has not been given its authority yet")
        return _server_context(self._seed, name, protocol, int(time.time() // _DAY_SECONDS))

    async def resolve(self, name: str) -> list[IPv4Address]:
        """The guest has no say in this, so it cannot point a name at a server of its choice."""
        if name == HOST_NAME:
            return [IPv4Address(GATEWAY)]
        until, addresses = self._answers.get(name, (0.0, []))
        if until < time.monotonic():
            try:
                addresses = await self._look_up(name)
            except (AenvError, OSError):
                addresses = []
            if not addresses:
                raise Failure(f"the node cannot resolve {name}")
            if len(self._answers) >= _CACHED_NAMES:
                self._answers.clear()
            self._answers[name] = time.monotonic() + _ANSWER_SECONDS, addresses
        return addresses

    async def _look_up(self, name: str) -> list[IPv4Address]:
        if name not in self.surroundings.opened_names:
            return await Resolver(self.surroundings.resolv_conf, {}).addresses_of(name)
        found = await asyncio.get_running_loop().getaddrinfo(name, None, family=socket.AF_INET)
        return sorted({IPv4Address(item[4][0]) for item in found})


@functools.lru_cache(_CACHED_NAMES)
def _server_context(seed: bytes, name: str, protocol: str, day: int) -> ssl.SSLContext:
    """`day` renews each certificate long before it expires."""
    # Most proxies only check names, and need not load `cryptography`.
    from aenv_cli.runtime.network.proxy.authority import Authority

    return Authority(seed).context_for(name, protocol)


@functools.lru_cache(32)
def context_toward_server(protocols: tuple[str, ...] = (), only_authorities: str = "") -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=only_authorities or None)
    if not only_authorities:
        context.load_verify_locations(certifi.where())
    if protocols:
        context.set_alpn_protocols(protocols)
    return context
