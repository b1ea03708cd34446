"""Checking what callers ask of the proxy. No error quotes a header's value or a password."""

import re
import ssl
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address

from aenv_cli.errors import InvalidInput, LimitExceeded, Unsupported
from aenv_cli.runtime.network.proxy_rules import PLACEHOLDER, DomainRule, Header, Socks
from aenv_cli.runtime.network.rules import domain_name

DOMAIN_LIMIT = 256
HEADER_LIMIT = 32
VALUE_LIMIT = 8192
NAME_SERVER_LIMIT = 10
_LOGIN_LIMIT, _CA_LIMIT = 255, 8192
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]{1,128}", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
# They say where a request goes or where it ends.
_RESERVED = {
    "host",
    "content-length",
    "transfer-encoding",
    "connection",
    "upgrade",
    "te",
    "trailer",
    "expect",
}


def fits_in_a_header(value: str) -> bool:
    return not _CONTROL.search(value)


def parse_domains(rules: Mapping[str, Sequence[Mapping[str, str]]]) -> tuple[DomainRule, ...]:
    """Each domain has a list of sets of headers, in which a later header replaces an earlier one."""
    if len(rules) > DOMAIN_LIMIT:
        raise LimitExceeded(f"a sandbox can have rules for {DOMAIN_LIMIT} domains", hint="use *.DOMAIN")
    parsed: dict[str, dict[str, Header]] = {}
    for domain, sets in rules.items():
        headers = parsed.setdefault(_domain(domain), {})
        for name, value in (pair for one in sets for pair in one.items()):
            header = _header(name, value.strip(" \t"))
            earlier = headers.get(name.lower())
            if earlier and (earlier.is_conditional or header.is_conditional):
                raise InvalidInput(f"the header {name} has a randomized placeholder, so it cannot repeat")
            headers[name.lower()] = header
        if len(headers) > HEADER_LIMIT:
            raise LimitExceeded(f"a domain can get {HEADER_LIMIT} headers")
    return tuple(DomainRule(domain=key, headers=tuple(found.values())) for key, found in parsed.items())


def _domain(text: str) -> str:
    bare = text.strip().removeprefix("*.")
    if (name := domain_name(bare)) is None:
        raise InvalidInput(
            f"cannot add headers for {text[:80]!r}: it is not a domain",
            hint="write api.example.com or *.example.com, with no scheme and no port",
        )
    return name if bare == text.strip() else f"*.{name}"


def _header(name: str, value: str) -> Header:
    if not _TOKEN.fullmatch(name):
        raise InvalidInput("a header's name must be one word of up to 128 characters, with no colon")
    if name.lower() in _RESERVED:
        raise InvalidInput(f"a rule cannot set the header {name}")
    if not fits_in_a_header(value):
        raise InvalidInput(f"the value of the header {name} holds a control character")
    if len(value.encode()) > VALUE_LIMIT:
        raise LimitExceeded(f"the value of the header {name} passes {VALUE_LIMIT} bytes")
    if "${e2b.identity." in value:
        raise Unsupported("aenv does not offer workload identities (iam)", hint="use a secret")
    if re.search(r"\$\{(e2b|secrets?)\.", PLACEHOLDER.sub("", value), re.IGNORECASE):
        raise InvalidInput(f"the header {name} has a broken placeholder", hint="write ${e2b.secrets.NAME}")
    return Header(name=name, value=value)


def parse_name_servers(addresses: Iterable[str] | None) -> tuple[str, ...] | None:
    if addresses is None:
        return None
    try:
        parsed = tuple(dict.fromkeys(str(IPv4Address(address.strip())) for address in addresses))
    except ValueError as error:
        raise InvalidInput(f"dnsServers takes IPv4 addresses: {str(error)[:200]}") from None
    if len(parsed) > NAME_SERVER_LIMIT:
        raise InvalidInput(f"dnsServers takes {NAME_SERVER_LIMIT} addresses")
    return parsed


@dataclass(frozen=True)
class SocksRequest:
    address: str
    username: str = ""
    password: str = field(default="", repr=False)
    tls: bool = False
    server_name: str = ""
    ca_cert: str = ""

    def parse(self) -> Socks:
        """The result lacks the password."""
        match = re.fullmatch(r"([^:@/]+):([0-9]{1,5})", self.address.strip())
        host = match and _host(match[1])
        if not (match and host and 0 < int(match[2]) <= 0xFFFF):
            raise InvalidInput("egressProxy.address must be HOST:PORT, with a name or an IPv4 address")
        if self.password and not self.username:
            raise InvalidInput("egressProxy.password needs a username")
        if max(len(self.username.encode()), len(self.password.encode())) > _LOGIN_LIMIT:
            raise InvalidInput(f"egressProxy's username and password can each have {_LOGIN_LIMIT} bytes")
        if (self.server_name or self.ca_cert) and not self.tls:
            raise InvalidInput("egressProxy.tls takes no other field unless it is enabled")
        if self.server_name and not _host(self.server_name):
            raise InvalidInput("egressProxy.tls.serverName is not a name")
        if self.ca_cert and not (len(self.ca_cert) <= _CA_LIMIT and _is_pem(self.ca_cert)):
            raise InvalidInput(
                f"egressProxy.tls.caCert must be certificates in PEM, of up to {_CA_LIMIT} bytes"
            )
        return Socks(
            host=host,
            port=int(match[2]),
            username=self.username,
            tls=self.tls,
            server_name=_host(self.server_name) or "",
            ca_cert=self.ca_cert.removeprefix("\ufeff"),
        )


def _host(text: str) -> str | None:
    try:
        return str(IPv4Address(text))
    except ValueError:
        return domain_name(text)


def _is_pem(text: str) -> bool:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text.removeprefix("\ufeff"))
    except (ssl.SSLError, TypeError, ValueError):
        return False
    return True
