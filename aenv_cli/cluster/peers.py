"""Calls from node to node, and the proof that each comes from a node."""

import asyncio
import hmac
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol, TypeVar

import httpx

from aenv_cli.cluster.schema import Member
from aenv_cli.errors import AenvError, Busy, error_class
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.projects import current_caller

R = TypeVar("R", bound=Record)

PEER_HEADER = "x-aenv-peer"
PEER_PATH = "/cluster/v1/"
CONNECT_SECONDS = 3
_CALLS = 100


class Failure(Record):
    """An error as the API's bodies spell it."""

    error_code: str
    message: str
    hint: str | None = None
    cause: str | None = None

    @classmethod
    def of(cls, error: AenvError) -> "Failure":
        return cls(error_code=error.code, message=error.message, hint=error.hint, cause=error.cause)

    @property
    def error(self) -> AenvError:
        return error_class(self.error_code)(self.message, hint=self.hint, cause=self.cause)


def credential(secret: str, node: str) -> str:
    """What a node demands of the others. Sent to the wrong address, it opens that one node at most."""
    return hmac.digest(secret.encode(), node.encode(), "sha256").hex()


class Addressed(Protocol):
    """A member, or any other server of ours."""

    @property
    def id(self) -> str: ...
    @property
    def url(self) -> str: ...


def unreachable(member: Addressed, cause: object) -> Busy:
    message = f"cannot reach node {member.id} at {member.url}: {cause}"
    return Busy(message, hint="try again in a moment", cause="node_unreachable")


class Peers:
    def __init__(self, secret: str, tls: ssl.SSLContext) -> None:
        self.secret = secret
        self.tls = tls
        # One for each node, because httpx looks through its whole pool at every request.
        self._clients: dict[tuple[str, bool], httpx.AsyncClient] = {}
        self._waiting: defaultdict[str, set[asyncio.Timeout]] = defaultdict(set)

    async def call(self, member: Member, verb: str, body: Record, reply: type[R], seconds: float) -> R:
        answer = await self.request(member, "POST", PEER_PATH + verb, seconds, body.model_dump_json())
        return reply.model_validate_json(answer)

    async def request(
        self, member: Member, method: str, target: str, seconds: float, body: str = ""
    ) -> bytes:
        """The node answers for itself, and passes nothing on."""
        async with self._answer(member, method, target, seconds, body) as response:
            return await response.aread()

    @asynccontextmanager
    async def lines(self, member: Member, target: str) -> AsyncIterator[AsyncIterator[str]]:
        """Read an answer that may have no end."""
        async with self._answer(member, "GET", target, None) as response:
            yield response.aiter_lines()

    @asynccontextmanager
    async def _answer(
        self, member: Member, method: str, target: str, seconds: float | None, body: str = ""
    ) -> AsyncIterator[httpx.Response]:
        # Endless streams have a pool without a bound, so that they keep no call waiting.
        key = (member.id, seconds is None)
        if key not in self._clients:
            self._clients[key] = httpx.AsyncClient(
                verify=self.tls,
                trust_env=False,
                timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
                limits=httpx.Limits(
                    max_connections=None if seconds is None else _CALLS, max_keepalive_connections=20
                ),
                headers={PEER_HEADER: credential(self.secret, member.id)},
            )
        client, limit = self._clients[key], asyncio.timeout(seconds)
        self._waiting[member.id].add(limit)
        # A part of an answer for a project is that project's to see. A call is the node's own.
        key_digest = "" if target.startswith(PEER_PATH) else current_caller().key
        headers = {PEER_HEADER: f"{credential(self.secret, member.id)} {key_digest}"} if key_digest else {}
        try:
            async with (
                limit,
                client.stream(method, member.url + target, content=body, headers=headers) as response,
            ):
                if not response.is_success:
                    raise Failure.model_validate_json(await response.aread()).error
                yield response
        except (httpx.HTTPError, OSError, ValueError) as failure:
            raise unreachable(member, str(failure) or "no answer") from None
        finally:
            self._waiting[member.id].discard(limit)

    def give_up(self, node: str) -> None:
        for limit in self._waiting[node]:
            if not limit.expired():
                limit.reschedule(0)

    async def close(self) -> None:
        for client in self._clients.values():
            await client.aclose()
