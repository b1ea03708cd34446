"""etcd's v3 API through its own JSON gateway. docs/cluster.md says why no client library serves."""

import asyncio
import base64
import random
import re
import ssl
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx

from aenv_cli.config import Settings
from aenv_cli.errors import Busy, InvalidInput, RemoteError

Json = dict[str, Any]

# etcd takes 128 operations in a transaction, unless it is told otherwise.
BATCH = 100
_CONNECTIONS = 16
_UNAUTHENTICATED = 16
# gRPC's codes for a request that is wrong in itself, which no retry mends.
_REFUSALS = (3, 7, 8, _UNAUTHENTICATED)
# etcd says this, with the code of a full database, while it is behind. It has then done nothing.
_OVERLOADED = "too many requests"
_OVERLOAD_TRIES = 4
# What TLS, HTTP and the gateway say when etcd is up, but set up so that it cannot serve us.
_CAUSES = {
    "key usage|Missing (Authority|Subject) Key|not marked critical": (
        "Python 3.13 and later refuse a certificate that breaks RFC 5280",
        "give the authority keyUsage=keyCertSign, and every certificate its key identifiers",
    ),
    "CERTIFICATE_VERIFY_FAILED": (
        "its certificate is not trusted",
        "name its authority in etcd_ca, and use a host name that the certificate has",
    ),
    "ALERT_(BAD_CERTIFICATE|CERTIFICATE_REQUIRED|UNKNOWN_CA)": (
        "it wants a client certificate from an authority that it trusts",
        "set etcd_cert and etcd_key",
    ),
    "^(connection (closed|error)|write tcp|error reading from server)": (
        "its JSON gateway cannot connect to etcd itself",
        "with --client-cert-auth, etcd's own certificate needs the extended key usage clientAuth",
    ),
    "illegal request line": (
        "that port serves only gRPC",
        "name the URL that etcd has in --listen-client-http-urls",
    ),
    # The last case looks so too, when the hang-up overtakes gRPC's greeting.
    "^ReadError$|^Server disconnected": (
        "it hangs up",
        "if it lasts, check http:// against https://, and name any URL of etcd's --listen-client-http-urls",
    ),
    "404 page not found": ("it has no JSON gateway", "start etcd with --enable-grpc-gateway=true"),
}


class EtcdAway(Busy):
    """etcd did not answer. A write may have happened all the same, or may yet."""


@dataclass(frozen=True)
class Item:
    key: str
    value: bytes
    # When it was last written.
    revision: int
    lease: int


def _encode(data: str | bytes) -> str:
    return base64.b64encode(data.encode(errors="replace") if isinstance(data, str) else data).decode()


def _after(prefix: str) -> bytes:
    return prefix.encode(errors="replace") + b"\xff"


def check_url(url: str, what: str) -> str:
    try:
        parts = urlsplit(url)
        is_plain = parts.hostname and parts.port != 0 and not (parts.path.strip("/") or parts.username)
    except ValueError:
        is_plain = False
    if not is_plain or parts.scheme not in ("http", "https"):
        raise InvalidInput(f"{what} is not a plain URL", hint="write it as http://HOST:PORT or https://…")
    return f"{parts.scheme}://{parts.netloc}"


def tls_context(authority: str, certificate: str = "", key: str = "") -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=authority or None)
        if certificate:
            context.load_cert_chain(certificate, key or None)
    except OSError as error:
        files = ", ".join(filter(None, (authority, certificate, key)))
        raise InvalidInput(f"cannot load {files}: {error.strerror}", hint="give PEM files") from None
    return context


def _away(url: str, error: Exception) -> EtcdAway:
    said = str(error) or ("no answer" if isinstance(error, httpx.TimeoutException) else type(error).__name__)
    for words, (cause, hint) in _CAUSES.items():
        if re.search(words, said):
            return EtcdAway(f"cannot use etcd at {url}: {cause} ({said})", hint=hint)
    return EtcdAway(f"cannot reach etcd at {url}: {said}", hint="try again; check etcd if it lasts")


class Etcd:
    """Every key is relative to the cluster's prefix, and every read is linearizable."""

    def __init__(self, settings: Settings) -> None:
        self._urls = [check_url(url, "an etcd endpoint") for url in settings.etcd]
        self._current = 0
        self._prefix = settings.etcd_prefix.rstrip("/") + "/"
        self._login = {"name": settings.etcd_user, "password": settings.etcd_password}
        self._token = ""
        # A leader that hangs costs two of these, through a follower and then itself, within one permit.
        self._timeout = min(5.0, settings.lease_seconds / (5 if len(self._urls) > 1 else 3))
        # httpx's own queue for a connection costs time quadratic in its length.
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        tls = tls_context(settings.etcd_ca, settings.etcd_cert, settings.etcd_key)
        self._http = httpx.AsyncClient(verify=tls, trust_env=False, timeout=self._timeout)
        self.keys_read = 0

    async def close(self) -> None:
        await self._http.aclose()

    async def _call(self, path: str, body: Json, *, repeatable: bool = True) -> Json:
        async with self._turns:
            for _ in self._urls:
                index = self._current
                try:
                    return await self._call_at(self._urls[index], path, body)
                except (httpx.HTTPError, ssl.SSLError, ValueError) as error:
                    self._current = (index + 1) % len(self._urls)
                    away = _away(self._urls[index], error)
                    if not repeatable and not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                        break
        raise away

    async def _post(self, url: str, path: str, body: Json, token: str) -> Json:
        headers = {"Authorization": token} if token else {}
        response = await self._http.post(f"{url}/v3/{path}", json=body, headers=headers)
        if 400 <= response.status_code < 500 and not response.text.startswith("{"):
            if response.status_code == 404:
                raise ValueError(response.text.strip()[:200])
            return {"code": _REFUSALS[0], "message": response.text.strip()[:200]}
        reply: Json = response.json()
        # A streamed call nests its answer and its error.
        nested = reply.get("result") or reply.get("error")
        return nested if isinstance(nested, dict) else reply

    async def _call_at(self, url: str, path: str, body: Json) -> Json:
        async def post(path: str, body: Json, token: str) -> Json:
            for tries_left in reversed(range(_OVERLOAD_TRIES)):
                reply = await self._post(url, path, body, token)
                if _OVERLOADED not in reply.get("message", "").lower():
                    return reply
                if tries_left:  # All the pauses together are shorter than one timeout.
                    await asyncio.sleep(self._timeout * random.uniform(0.5, 1) / 2**tries_left)
            raise ValueError(reply["message"])

        reply: Json = {"code": _UNAUTHENTICATED}
        if self._token or not self._login["name"]:
            reply = await post(path, body, self._token)
        # A token ends with a timeout, a restart of etcd or a change to its users.
        if self._login["name"] and reply.get("code", reply.get("grpc_code")) in _REFUSALS:
            reply = await post("auth/authenticate", self._login, "")
            if "token" in reply:
                self._token = reply["token"]
                reply = await post(path, body, self._token)
        if reply.get("code") in _REFUSALS:
            raise RemoteError(
                f"etcd at {url} refuses: {reply.get('message')}",
                hint="check etcd_user and etcd_password, the user's role, and etcd's alarms",
            )
        if "header" not in reply:
            raise ValueError(reply.get("message", "the answer is not etcd's"))
        return reply

    def _items(self, reply: Json) -> list[Item]:
        rows = reply.get("kvs", ())
        self.keys_read += len(rows)
        return [
            Item(
                base64.b64decode(row["key"]).decode().removeprefix(self._prefix),
                base64.b64decode(row.get("value", "")),
                int(row["mod_revision"]),
                int(row.get("lease", 0)),
            )
            for row in rows
        ]

    def key(self, key: str) -> Json:
        return {"key": _encode(self._prefix + key)}

    def under(self, prefix: str, *, after: str = "", limit: int = 0) -> Json:
        start = self._prefix + (f"{after}\0" if after else prefix)
        return {"key": _encode(start), "range_end": _encode(_after(self._prefix + prefix)), "limit": limit}

    async def read(self, keys: Json) -> list[Item]:
        return self._items(await self._call("kv/range", keys))

    async def get(self, key: str) -> Item | None:
        return next(iter(await self.read(self.key(key))), None)

    async def read_all(self, *ranges: Json) -> list[list[Item]]:
        """Read several ranges as of one moment. Each counts as an operation of a transaction."""
        reply = await self._call("kv/txn", {"success": [{"request_range": keys} for keys in ranges]})
        return [self._items(one["response_range"]) for one in reply.get("responses", ())]

    async def glance(self, key: str, prefix: str) -> tuple[int, int]:
        """Return a key's revision and how many keys have a prefix, without reading those."""
        ranges = (self.key(key), self.under(prefix) | {"count_only": True})
        reply = await self._call("kv/txn", {"success": [{"request_range": keys} for keys in ranges]})
        one, many = (answer["response_range"] for answer in reply["responses"])
        return sum(item.revision for item in self._items(one)), int(many.get("count", 0))

    async def pages(self, prefix: str, *, after: str = "", size: int) -> AsyncIterator[list[Item]]:
        while page := await self.read(self.under(prefix, after=after, limit=size)):
            yield page
            if len(page) < size:
                return
            after = page[-1].key

    def is_at(self, key: str, revision: int) -> Json:
        """A condition: the key was last written at `revision`, or is absent if that is 0."""
        return {**self.key(key), "target": "MOD", "result": "EQUAL", "mod_revision": revision}

    def none_after(self, keys: Json, revision: int) -> Json:
        """A condition: none of a range's keys was written after `revision`. With 0, the range is empty."""
        bounds = {name: keys[name] for name in ("key", "range_end")}
        return {**bounds, "target": "MOD", "result": "LESS", "mod_revision": revision + 1}

    def only_under(self, prefix: str, part: str) -> list[Json]:
        """Conditions: every key that begins with `prefix` begins with the longer `part`."""
        whole, own = self.under(prefix), self.under(part)
        outside = whole | {"range_end": own["key"]}, whole | {"key": own["range_end"]}
        return [self.none_after(keys, 0) for keys in outside]

    def holds(self, key: str, value: str) -> Json:
        return {**self.key(key), "target": "VALUE", "result": "EQUAL", "value": _encode(value)}

    def put(self, key: str, value: str = "", lease: int = 0) -> Json:
        return {"request_put": {**self.key(key), "value": _encode(value), "lease": str(lease)}}

    def delete(self, key: str) -> Json:
        return {"request_delete_range": self.key(key)}

    def when(self, condition: Json, *changes: Json) -> Json:
        """Changes that are left out, without failing the others, unless the condition holds."""
        return {"request_txn": {"compare": [condition], "success": changes}}

    def as_one(self, changes: Sequence[Json]) -> Json:
        """etcd's limit on a transaction's operations counts only the longest of several such lists."""
        return {"request_txn": {"success": changes}}

    async def commit(self, changes: Sequence[Json], *, only_if: Sequence[Json] = ()) -> int:
        """Make all the changes and return their revision, or 0 if a condition does not hold."""
        reply = await self._call("kv/txn", {"compare": only_if, "success": changes}, repeatable=False)
        return int(reply["header"]["revision"]) if reply.get("succeeded") else 0

    async def grant(self, seconds: int) -> int:
        return int((await self._call("lease/grant", {"TTL": seconds}))["ID"])

    async def keep_alive(self, lease: int) -> None:
        await self._call("lease/keepalive", {"ID": str(lease)})

    async def revoke(self, lease: int) -> None:
        await self._call("kv/lease/revoke", {"ID": str(lease)})
