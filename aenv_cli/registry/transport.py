"""HTTP for registries: pooled connections, private CAs, proxies, redirects and our own errors."""

import re
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http.cookiejar import CookieJar, DefaultCookiePolicy
from pathlib import Path

import certifi
import httpx

from aenv_cli import __version__
from aenv_cli.errors import InvalidInput, LimitExceeded, RemoteError
from aenv_cli.registry.access import Access
from aenv_cli.registry.credentials import docker_folder
from aenv_cli.registry.environment import environment, is_loopback, proxy_for
from aenv_cli.registry.guarded import GuardedTransport, addresses_of
from aenv_cli.registry.retry import CONNECT_SECONDS, READ_SECONDS, Refused, Throttled, one_line, retry_after

MAX_REDIRECTS = 10
# A registry hashes or moves a whole layer before it acknowledges the upload.
COMMIT_SECONDS = 300
_CERTS_FOLDERS = (Path("/etc/docker/certs.d"), Path("/etc/containers/certs.d"))
_SMALL_BODY_BYTES = 64 * 1024

# A function, so that each try sends the body from its start.
Body = bytes | Callable[[], Iterable[bytes]] | None


class Transport:
    """Reaches one registry, and the token server and blob storage that it names."""

    def __init__(self, host: str, access: Access) -> None:
        self._host = host
        self._access = access
        self._env = environment(access)
        self._lock = threading.Lock()
        self._clients: dict[tuple[str, bytes], httpx.Client] = {}

    def close(self) -> None:
        with self._lock:
            for client in self._clients.values():
                client.close()
            self._clients.clear()

    def send(
        self,
        method: str,
        url: httpx.URL,
        headers: Mapping[str, str],
        body: Body = None,
        authorize: Callable[[httpx.URL], str] = lambda url: "",
    ) -> httpx.Response:
        """Follow redirects and return the reply with its body unread. The caller closes it.

        `authorize` gives each server on the way its own Authorization. One in `headers` stays with the first.
        """
        headers = dict(headers)
        timeout = httpx.Timeout(COMMIT_SECONDS if callable(body) else READ_SECONDS, connect=CONNECT_SECONDS)
        for _ in range(MAX_REDIRECTS):
            signed = {**headers, "Authorization": header} if (header := authorize(url)) else headers
            with http_errors(url):
                client, content = self._client(url), body() if callable(body) else body
                request = client.build_request(method, url, headers=signed, content=content, timeout=timeout)
                response = client.send(request, stream=True)
                if not response.has_redirect_location:
                    return response
            discard(response)
            target = follow(url, response.headers["Location"])
            if not same_origin(url, target):
                if method == "POST" and body:
                    raise Refused(f"{address(url)} redirects a login to {address(target)}", hint=ASK_OPERATOR)
                headers.pop("Authorization", None)
            url = target
        raise Refused(f"{address(url)} redirects more than {MAX_REDIRECTS} times", hint=ASK_OPERATOR)

    def _client(self, url: httpx.URL) -> httpx.Client:
        with self._lock:
            if (url.scheme, url.netloc) not in self._clients:
                self._clients[url.scheme, url.netloc] = self._connect(url)
            return self._clients[url.scheme, url.netloc]

    def _connect(self, url: httpx.URL) -> httpx.Client:
        # Loading the authorities takes tens of milliseconds, which plain HTTP can spare.
        tls = self._tls() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=30)
        try:
            proxy, reach = proxy_for(str(url), self._env), self._access.reach
            transport: httpx.BaseTransport = httpx.HTTPTransport(verify=tls, proxy=proxy, limits=limits)
            if reach and proxy:
                with suppress(OSError):  # Only the proxy may know the name, and it has the last word.
                    addresses_of(url, reach)
            elif reach:
                transport = GuardedTransport(transport, reach)
            return httpx.Client(
                transport=transport,
                trust_env=False,
                cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
                headers={"User-Agent": f"aenv/{__version__}", "Accept-Encoding": "identity"},
            )
        except (ValueError, ImportError, httpx.InvalidURL):
            hint = "HTTPS_PROXY and HTTP_PROXY take http://[USER:PASSWORD@]HOST:PORT"
            raise InvalidInput(
                f"cannot reach {address(url)}: the proxy's URL is unusable", hint=hint
            ) from None

    def _tls(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        system = ssl.get_default_verify_paths()
        context.load_verify_locations(certifi.where(), self._env.get("SSL_CERT_DIR", system.openssl_capath))
        files = [Path(self._env["SSL_CERT_FILE"])] if "SSL_CERT_FILE" in self._env else []
        docker = docker_folder(self._access)
        for folder in (*_CERTS_FOLDERS, *([docker / "certs.d"] if docker else [])):
            with suppress(PermissionError):
                files += sorted((folder / self._host).glob("*.c*rt"))
        for file in files:
            try:
                if file.suffix == ".cert" and file.with_suffix(".key").exists():
                    if self._access.node_logins:
                        context.load_cert_chain(file, file.with_suffix(".key"), password="")
                else:
                    text = file.read_bytes().decode("ascii", errors="ignore")
                    context.load_verify_locations(cadata=text)
            except (OSError, ValueError) as error:
                hint = "it must be a readable file in PEM format"
                raise InvalidInput(f"cannot load certificate {file}: {one_line(error)}", hint=hint) from error
        return context


ASK_OPERATOR = "check the address, or ask the registry's operator"


def address(url: httpx.URL) -> str:
    """Name a server without the path and query, which may hold a signature."""
    return url.netloc.decode()


def same_origin(one: httpx.URL, other: httpx.URL) -> bool:
    return (one.scheme, one.netloc) == (other.scheme, other.netloc)


def follow(base: httpx.URL, location: str) -> httpx.URL:
    """Resolve a URL that a server named, which must be no less secure than its own."""
    with http_errors(base):
        target = base.join(location)
    stays_local = is_loopback(base.host) and is_loopback(target.host)
    if target.scheme == "https" or (target.scheme == "http" and (base.scheme == "http" or stays_local)):
        return target
    raise Refused(f"{address(base)} points to {address(target)} without HTTPS", hint=ASK_OPERATOR)


@contextmanager
def http_errors(url: httpx.URL) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        cause = "it does not answer" if isinstance(error, httpx.TimeoutException) else one_line(error)
        message = f"cannot reach {address(url)}: {cause}"
        if "CERTIFICATE_VERIFY_FAILED" in cause:
            hint = f"name its authority in SSL_CERT_FILE, or in /etc/docker/certs.d/{address(url)}/ca.crt"
            raise Refused(message, hint=hint) from error
        if "[SSL" in cause and "EOF" not in cause:
            raise Refused(message, hint="only a registry on loopback may speak plain HTTP") from error
        raise RemoteError(message, hint="check the address, the network and HTTPS_PROXY") from error


def read_body(response: httpx.Response, limit: int = _SMALL_BODY_BYTES) -> bytes:
    """Read and close a reply that must fit in memory."""
    body = bytearray()
    try:
        with http_errors(response.url):
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > limit:
                    message = f"a reply from {address(response.url)} passes the limit of {limit} bytes"
                    raise LimitExceeded(message, hint=ASK_OPERATOR)
    finally:
        response.close()
    return bytes(body)


def discard(response: httpx.Response) -> bytes:
    """Close a reply whose body hardly matters. Reading it to its end keeps the connection."""
    with suppress(RemoteError, LimitExceeded):
        return read_body(response)
    return b""


def failure(response: httpx.Response, step: str) -> RemoteError:
    """Close an unwelcome reply and return its error."""
    said = re.search(rb'"(?:message|details|error)"\s*:\s*"([^"]+)', discard(response))
    status = response.status_code
    message = f"{step}: {address(response.url)} answers {status} {httpx.codes.get_reason_phrase(status)}"
    message += f" ({one_line(said[1].decode(errors='replace'))})" if said else ""
    if status == 429 or (status == 503 and "Retry-After" in response.headers):
        return Throttled(message, retry_after(response.headers.get("Retry-After", ""), 1))
    if status >= 500 or status == 408:
        return RemoteError(message, hint="try again later")
    return Refused(message, hint=ASK_OPERATOR)
