"""The guests' name server: a forwarder to the host's resolvers that also enforces domain rules."""

import asyncio
import logging
import socket
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path
from typing import Protocol

import dns.asyncquery
import dns.exception
import dns.flags
import dns.inet
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset

from aenv_cli.errors import AenvError
from aenv_cli.runtime.network.addresses import GATEWAY, HOST_NAME
from aenv_cli.runtime.network.journal import Outcome

log = logging.getLogger(__name__)

MAX_QUERIES_AT_ONCE = 64
MAX_QUERY_BYTES = 1232
UPSTREAM_TIMEOUT = 2.0
_MAX_UPSTREAMS = 3
_TCP_QUERIES = 8
_TCP_SECONDS = 15.0
_OWN_TTL = 10
# Guests have no IPv6, and would only try such an address first.
_WITHHELD = (dns.rdatatype.AAAA,)
# These offer QUIC and encrypted greetings, which hide from the proxy the name that is asked for.
_WITHHELD_BEHIND_PROXY = (*_WITHHELD, dns.rdatatype.HTTPS, dns.rdatatype.SVCB)
_OUTCOMES: dict[int, Outcome] = {dns.rcode.NOERROR: "allowed", dns.rcode.REFUSED: "refused"}


class Gate(Protocol):
    """A sandbox's say in its own queries."""

    @property
    def uses_proxy(self) -> bool: ...
    def peers(self, name: str) -> Sequence[IPv4Address]: ...
    def resolves(self, name: str) -> bool: ...
    def looked_up(self, name: str, outcome: Outcome, detail: str) -> None: ...
    async def learn(self, name: str, addresses: Sequence[IPv4Address]) -> None: ...


class Resolver:
    def __init__(self, resolv_conf: Path, opened_names: Mapping[str, Sequence[IPv4Address]]) -> None:
        self._resolv_conf = resolv_conf
        self._opened_names = opened_names

    def listen(self, gate: Gate, udp: socket.socket, tcp: socket.socket) -> "Listener":
        return Listener(self, gate, udp, tcp)

    async def answer(self, wire: bytes, gate: Gate, *, tcp: bool) -> bytes | None:
        """Return the reply to a guest's message, or None for one that is not a query."""
        try:
            query = dns.message.from_wire(wire)
        except (dns.exception.DNSException, ValueError):
            return None
        if query.flags & dns.flags.QR:
            return None
        reply = dns.message.make_response(query, recursion_available=True, our_payload=MAX_QUERY_BYTES)
        try:
            await self._fill(reply, gate)
        except (AenvError, dns.exception.DNSException) as error:
            log.debug("cannot answer a guest's query: %s", error)
            reply.answer, reply.authority = [], []
            reply.set_rcode(dns.rcode.SERVFAIL)
        _record(reply, gate)
        limit = 65535 if tcp else min(max(query.payload, 512), MAX_QUERY_BYTES)
        try:
            return reply.to_wire(max_size=limit, prefer_truncation=True)
        except dns.exception.DNSException:
            return None

    async def _fill(self, reply: dns.message.Message, gate: Gate) -> None:
        if reply.opcode() != dns.opcode.QUERY or len(reply.question) != 1:
            reply.set_rcode(dns.rcode.NOTIMP)
            return
        question = reply.question[0]
        name = question.name.to_text(omit_final_dot=True).lower()
        peers = gate.peers(name)
        own = peers or ((IPv4Address(GATEWAY),) if name == HOST_NAME else self._opened_names.get(name))
        is_lookup = question.rdclass == dns.rdataclass.IN and not dns.rdatatype.is_metatype(question.rdtype)
        if not is_lookup or (own is None and not gate.resolves(name)):
            reply.set_rcode(dns.rcode.REFUSED)
        elif own is not None:
            if own and question.rdtype == dns.rdatatype.A:
                reply.answer = [dns.rrset.from_text(question.name, _OWN_TTL, "IN", "A", *map(str, own))]
                if not peers:
                    await gate.learn(name, own)
        elif question.rdtype not in (_WITHHELD_BEHIND_PROXY if gate.uses_proxy else _WITHHELD):
            found = await self._ask_upstream(question)
            reply.set_rcode(found.rcode())
            reply.answer, reply.authority = found.answer, found.authority
            # Only what the chain of CNAMEs leads to counts, not other records that came along.
            if question.rdtype == dns.rdatatype.A and (records := found.resolve_chaining().answer):
                await gate.learn(name, [IPv4Address(record.address) for record in records])

    async def addresses_of(self, name: str) -> list[IPv4Address]:
        try:
            found = await self._ask_upstream(dns.message.make_query(name, "A").question[0])
            return [IPv4Address(record.address) for record in found.resolve_chaining().answer or ()]
        except dns.exception.DNSException:
            return []

    async def _ask_upstream(self, question: dns.rrset.RRset) -> dns.message.QueryMessage:
        # A query of our own making carries nothing of the guest's out but the name and the type.
        query = dns.message.make_query(question.name, question.rdtype, use_edns=0, payload=MAX_QUERY_BYTES)
        for server in self._upstreams():
            with suppress(dns.exception.DNSException, OSError, EOFError):
                found, _ = await dns.asyncquery.udp_with_fallback(query, server, UPSTREAM_TIMEOUT)
                settled = found.rcode() in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN)
                if settled and isinstance(found, dns.message.QueryMessage):
                    return found
        raise AenvError(f"no resolver of the host answers for {question.name}")

    def _upstreams(self) -> list[str]:
        """Read the host's resolvers anew, since DHCP and VPNs change them."""
        lines: list[list[str]] = []
        with suppress(OSError):
            lines = [
                line.split() for line in self._resolv_conf.read_text("utf-8-sig", "replace").splitlines()
            ]
        servers = [words[1] for words in lines if len(words) > 1 and words[0] == "nameserver"]
        # With none listed, the C library asks loopback too.
        return [server for server in servers if dns.inet.is_address(server)][:_MAX_UPSTREAMS] or ["127.0.0.1"]


def _record(reply: dns.message.Message, gate: Gate) -> None:
    # A query for IPv6 only doubles one for IPv4, and never leaves the host.
    if len(reply.question) == 1 and reply.question[0].rdtype not in _WITHHELD:
        name, outcome = (
            reply.question[0].name.to_text(omit_final_dot=True).lower(),
            _OUTCOMES.get(reply.rcode()),
        )
        gate.looked_up(name, outcome or "failed", "" if outcome else dns.rcode.to_text(reply.rcode()))


class Listener:
    """Serves one guest on the sockets of its slot, which stay the slot's to close."""

    def __init__(self, resolver: Resolver, gate: Gate, udp: socket.socket, tcp: socket.socket) -> None:
        self._resolver, self._gate, self._udp, self._tcp = resolver, gate, udp, tcp
        self._loop = asyncio.get_running_loop()
        self.tasks: set[asyncio.Task[None]] = set()
        self._loop.add_reader(udp.fileno(), self._on_datagram)
        self._loop.add_reader(tcp.fileno(), self._on_connection)

    def close(self) -> None:
        self._loop.remove_reader(self._udp.fileno())
        self._loop.remove_reader(self._tcp.fileno())
        for task in self.tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        if len(self.tasks) > MAX_QUERIES_AT_ONCE:
            task.cancel()
        return task

    def _on_datagram(self) -> None:
        with suppress(OSError):
            self._spawn(self._serve_datagram(*self._udp.recvfrom(MAX_QUERY_BYTES)))

    def _on_connection(self) -> None:
        with suppress(OSError):
            connection, _ = self._tcp.accept()
            connection.setblocking(False)
            self._spawn(self._serve_connection(connection)).add_done_callback(lambda _: connection.close())

    async def _serve_datagram(self, wire: bytes, sender: tuple[str, int]) -> None:
        if reply := await self._resolver.answer(wire, self._gate, tcp=False):
            with suppress(OSError):
                self._udp.sendto(reply, sender)

    async def _serve_connection(self, connection: socket.socket) -> None:
        with suppress(OSError, EOFError):
            async with asyncio.timeout(_TCP_SECONDS):
                for _ in range(_TCP_QUERIES):
                    length = int.from_bytes(await self._receive(connection, 2))
                    if length > MAX_QUERY_BYTES:
                        return
                    wire = await self._receive(connection, length)
                    if not (reply := await self._resolver.answer(wire, self._gate, tcp=True)):
                        return
                    await self._loop.sock_sendall(connection, len(reply).to_bytes(2) + reply)

    async def _receive(self, connection: socket.socket, length: int) -> bytes:
        data = b""
        while len(data) < length:
            if not (part := await self._loop.sock_recv(connection, length - len(data))):
                raise EOFError
            data += part
        return data
