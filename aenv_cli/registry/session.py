"""A conversation with one registry: its scheme, its challenges and our tokens."""

import base64
import math
import re
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from urllib.parse import urlencode

import httpx
from pydantic import BaseModel, Field, ValidationError

from aenv_cli.errors import RemoteError
from aenv_cli.registry.access import Access, RegistryLogin
from aenv_cli.registry.credentials import find_login
from aenv_cli.registry.environment import is_loopback
from aenv_cli.registry.reference import DOCKER_HUB, parse_host, registry_host
from aenv_cli.registry.retry import Refused, retrying
from aenv_cli.registry.transport import (
    ASK_OPERATOR,
    Body,
    Transport,
    discard,
    failure,
    follow,
    read_body,
    same_origin,
)

_CHALLENGE_FIELD = re.compile(r'(\w+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*))')
# The life of a token whose server states none.
_DEFAULT_TOKEN_SECONDS = 60


class Denied(Refused):
    """The registry wants a login, or a better one."""

    def __init__(self, step: str, host: str, *, anonymous: bool) -> None:
        cause = "asks for a login" if anonymous else "refuses the login, or grants it no access"
        super().__init__(f"{step}: {host} {cause}", hint=f"sign in with `aenv login {host}`")
        self.anonymous = anonymous


class _Token(BaseModel):
    token: str | None = Field(None, pattern=r"^[!-~]*$")
    access_token: str | None = Field(None, pattern=r"^[!-~]*$")
    expires_in: float | None = None


class Session:
    """Safe to share between threads, which then share its connections and its token."""

    def __init__(self, host: str, scope: str, access: Access) -> None:
        self.host = host
        self.transport = Transport(host, access)
        self._scope = scope
        self._access = access
        plain_mirror = access.mirror.lower().startswith("http://") and registry_host(access.mirror) == host
        server = "registry-1.docker.io" if host == DOCKER_HUB else host
        self._base = httpx.URL(f"{'http' if plain_mirror else 'https'}://{server}")
        self._scheme_known = plain_mirror or not is_loopback(self._base.host)
        self._lock = threading.Lock()
        self._challenge = ""
        self._authorization = ""
        self._renew_at = math.inf
        self._anonymous = True

    def close(self) -> None:
        self.transport.close()

    def url(self, path: str) -> httpx.URL:
        if not self._scheme_known:
            self._base = self._find_scheme()
            self._scheme_known = True
        return self._base.copy_with(path=f"/v2/{path}")

    def send(
        self, step: str, method: str, url: httpx.URL, headers: Mapping[str, str] = {}, body: Body = None
    ) -> httpx.Response:
        """Make one request, signing in if asked to. The caller closes the reply."""
        if not same_origin(url, self._base):
            return self.transport.send(method, url, headers, body)
        for may_sign_in in (True, False):
            if time.time() >= self._renew_at:
                self._sign_in(step, self._challenge, self._authorization)
            used = self._authorization
            signed = {**headers, "Authorization": used} if used else headers
            response = self.transport.send(method, url, signed, body)
            # A challenge from blob storage gets no answer: the login is for the registry alone.
            if response.status_code not in (401, 403) or not same_origin(response.url, self._base):
                return response
            discard(response)
            if not may_sign_in or not (response.status_code == 401 or used):
                break
            self._sign_in(step, response.headers.get("WWW-Authenticate", self._challenge), used)
        raise Denied(step, self.host, anonymous=self._anonymous)

    def _find_scheme(self) -> httpx.URL:
        """On loopback plain HTTP is usual. A server with TLS answers it with 400, or hangs up."""
        plain = self._base.copy_with(scheme="http")
        try:
            response = self.transport.send("GET", plain.copy_with(path="/v2/"), {})
        except RemoteError as error:
            if not isinstance(error.__cause__, httpx.ReadError | httpx.RemoteProtocolError):
                raise
            try:
                discard(self.transport.send("GET", self._base.copy_with(path="/v2/"), {}))
            except Refused as refusal:
                raise (refusal if "CERTIFICATE" in refusal.message else error) from None
            return self._base
        discard(response)
        return self._base if response.status_code == 400 else plain

    def _sign_in(self, step: str, challenge: str, rejected: str) -> None:
        with self._lock:
            if self._authorization != rejected:
                return  # Another thread was quicker.
            # Looked up each time, since a credential helper's answer expires too.
            login = find_login(self.host, self._access)
            self._anonymous = login is None
            if bearer := re.search(r"(?:^|,)\s*bearer\s(.*)", challenge, re.IGNORECASE):
                began = time.time()
                token = self._fetch_token(step, bearer[1], login)
                self._authorization = f"Bearer {token.token or token.access_token}"
                self._renew_at = began + 0.9 * (token.expires_in or _DEFAULT_TOKEN_SECONDS)
            elif login:
                self._authorization, self._renew_at = _basic(login), math.inf
            else:
                raise Denied(step, self.host, anonymous=True)
            self._challenge = challenge

    def _fetch_token(self, step: str, challenge: str, login: RegistryLogin | None) -> _Token:
        found = reversed(_CHALLENGE_FIELD.findall(challenge))
        fields = {name.lower(): quoted or bare for name, quoted, bare in found}
        realm = follow(self._base, fields.get("realm", ""))
        wanted = {"service": fields.get("service"), "scope": self._scope}
        query = {name: value for name, value in wanted.items() if value}
        if login and login.identity_token:
            form = {"grant_type": "refresh_token", "refresh_token": login.identity_token, "client_id": "aenv"}
            headers = {"Content-Type": "application/x-www-form-urlencoded"}
            response = self.transport.send("POST", realm, headers, urlencode(form | query).encode())
        else:
            headers = {"Authorization": _basic(login)} if login else {}
            response = self.transport.send("GET", realm.copy_merge_params(query), headers)
        if response.status_code in (400, 401, 403):
            discard(response)
            raise Denied(step, self.host, anonymous=login is None)
        if response.status_code != 200:
            raise failure(response, step)
        with suppress(ValidationError):
            token = _Token.model_validate_json(read_body(response))
            if token.token or token.access_token:
                return token
        raise Refused(f"{step}: the token server of {self.host} sent no token", hint=ASK_OPERATOR)


def _basic(login: RegistryLogin) -> str:
    return "Basic " + base64.b64encode(f"{login.username}:{login.password}".encode()).decode()


def check_login(host: str, login: RegistryLogin, access: Access) -> str:
    """Try a login on its registry, and return the name to save it under in `Access.logins`."""
    host, step = parse_host(host), "cannot sign in"
    with closing(Session(host, "", access.model_copy(update={"logins": {host: login}}))) as session:

        def attempt() -> None:
            response = session.send(step, "GET", session.url(""))
            if response.status_code != 200:
                raise failure(response, step)
            discard(response)

        try:
            retrying(attempt)
        except Denied:
            hint = (
                "check the user name and the password; many registries take an access token as the password"
            )
            raise Refused(f"{step}: {host} refuses the login", hint=hint) from None
    return host
