"""What every request on a connection passes, in either version of HTTP."""

from aenv_cli.runtime.network.proxy.greeting import host_of
from aenv_cli.runtime.network.proxy.refusal import Refusal
from aenv_cli.runtime.network.proxy.tenant import Tenant
from aenv_cli.runtime.network.proxy_rules import Header

Headers = list[tuple[bytes, bytes]]


class Editor:
    def __init__(self, tenant: Tenant, name: str, *, is_ruled: bool) -> None:
        self._tenant, self._name = tenant, name
        self._known_host: bytes | None = None
        self._basis: tuple[object, object] = (None, None)
        self._ruled: frozenset[bytes] = frozenset()
        self._added: Headers = []
        self._conditional: list[Header] = []
        if is_ruled:
            self._prepare()

    def check(self, method: bytes, target: bytes, hosts: list[bytes]) -> None:
        """A server that has several names must not be asked for another than the connection's."""
        for host in hosts or [b""]:
            if host != self._known_host and (name := host_of(host)) != self._name:
                raise Refusal(f"the connection is for {self._name or 'no host'}", name=name)
            self._known_host = host
        if not (target.startswith(b"/") or target == b"*"):
            raise Refusal("the request's target is not a path")
        if method.upper() in (b"TRACE", b"TRACK") and self._tenant.rule_for(self._name):
            raise Refusal("TRACE would show the added headers")

    def edited(self, headers: Headers) -> Headers:
        """Put the rule's headers in place of those that the guest sent under their names."""
        tenant = self._tenant
        if self._basis[0] is not tenant.domains or self._basis[1] is not tenant.commons.values:
            self._prepare()
        result = [header for header in headers if header[0].lower() not in self._ruled] + self._added
        for header in self._conditional:
            name = header.name.encode()
            sent = [value.strip(b" \t") for key, value in headers if key.lower() == name.lower()]
            if sent == [header.value.encode()]:
                result.append((name, tenant.filled(header)))
        return result

    def _prepare(self) -> None:
        """Rules and secrets change under an open connection, but seldom."""
        tenant = self._tenant
        rule = tenant.rule_for(self._name)
        headers = rule.headers if rule else ()
        self._ruled = frozenset(header.name.lower().encode() for header in headers)
        self._added = [(one.name.encode(), tenant.filled(one)) for one in headers if not one.is_conditional]
        self._conditional = [one for one in headers if one.is_conditional]
        self._basis = tenant.domains, tenant.commons.values
