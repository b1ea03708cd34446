"""What a sandbox asks of the egress proxy. It holds no secret's value, so it can be stored as it is."""

import re

from aenv_cli.registry.manifest import Record

PLACEHOLDER = re.compile(r"\$\{e2b\.secrets\.([^{}]*)\}")
# Starts what a randomized placeholder holds in place of a name.
RANDOMIZED = "v2."


class Header(Record):
    name: str
    # Text with placeholders.
    value: str

    @property
    def references(self) -> list[str]:
        return [reference.lower() for reference in PLACEHOLDER.findall(self.value)]

    @property
    def is_conditional(self) -> bool:
        """Whether it is filled in only for a request that carries this very value."""
        return any(reference.startswith(RANDOMIZED) for reference in self.references)


class DomainRule(Record):
    # A name, or *.NAME.
    domain: str
    headers: tuple[Header, ...] = ()


class Socks(Record):
    """A SOCKS5 server of the user's, through which the sandbox's TCP connections leave."""

    host: str
    port: int
    username: str = ""
    sealed_password: str = ""
    tls: bool = False
    server_name: str = ""
    ca_cert: str = ""


class ProxyRules(Record):
    # Whose secrets the placeholders name.
    project: str = ""
    domains: tuple[DomainRule, ...] = ()
    socks: Socks | None = None
    # The fields above as a snapshot keeps them. Until its start, a snapshot's sandbox has only this.
    sealed: str = ""

    @property
    def is_unopened(self) -> bool:
        return not (self.domains or self.socks)

    @property
    def references(self) -> set[str]:
        return {one for rule in self.domains for header in rule.headers for one in header.references}

    def key_of(self, reference: str) -> str:
        """Where the proxy finds a secret's value among those of all projects."""
        return f"{self.project}~{reference.lower()}"
