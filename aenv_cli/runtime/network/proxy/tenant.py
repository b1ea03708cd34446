"""One machine's rules, as the proxy applies them."""

from ipaddress import IPv4Address, IPv4Network
from typing import Literal

from aenv_cli.runtime.network.journal import Journal
from aenv_cli.runtime.network.proxy.commons import Commons
from aenv_cli.runtime.network.proxy.greeting import Greeting
from aenv_cli.runtime.network.proxy.protocol import Assignment
from aenv_cli.runtime.network.proxy.refusal import Failure, Refusal
from aenv_cli.runtime.network.proxy_rules import PLACEHOLDER, DomainRule, Header, ProxyRules
from aenv_cli.runtime.network.rules import WEB_PORTS, AllowedNames, domain_name

# open: to the address, unread. learnt: to an address that only a name has opened.
# named: to wherever the name leads. ruled: the same, and TLS is opened to add headers.
Route = Literal["open", "learnt", "named", "ruled"]


class Tenant:
    def __init__(self, commons: Commons, assignment: Assignment) -> None:
        self.commons, self.namespace = commons, assignment.namespace
        self.journal = Journal()
        self.assign(assignment)

    def assign(self, assignment: Assignment) -> None:
        self.rules = rules = assignment.rules
        self._allowed, self._denied = rules.allowed_ranges, rules.denied_ranges
        self._names = AllowedNames(rules)
        # Such a sandbox's connections to the web's ports come here whatever their address.
        self._demands_names = rules.proxy is not None or rules.name_servers is not None
        self._proxy = rules.proxy or ProxyRules()
        self.domains = {rule.domain: rule for rule in self._proxy.domains}
        self.socks = self._proxy.socks

    def permits(self, name: str, address: IPv4Address) -> bool:
        return name in self._names or self._is_open(address)

    def _is_open(self, address: IPv4Address) -> bool:
        return is_within(address, self._allowed) or not is_within(address, self._denied)

    def route(self, greeting: Greeting, address: IPv4Address, port: int) -> Route:
        name = "" if greeting.name == str(address) else greeting.name
        if self.rule_for(name) and self.permits(name, address):
            return "ruled"
        if name in self._names and (self.socks or not self._is_open(address)):
            return "named"
        if self._is_open(address):
            return "open"
        if name:
            raise Refusal("the name is not allowed")
        # The firewall has let it come only because an allowed name has this address.
        if port in WEB_PORTS and (self._demands_names or greeting.protocol not in ("http", "text")):
            raise Refusal("it names no host")
        return "learnt"

    def rule_for(self, name: str) -> DomainRule | None:
        """The name's own rule wins, and then the longest wildcard."""
        labels = name.split(".")
        patterns = (name, *(".".join(["*", *labels[start:]]) for start in range(1, len(labels))))
        rule = next(filter(None, map(self.domains.get, patterns)), None)
        return rule if rule and domain_name(name) == name else None

    def filled(self, header: Header) -> bytes:
        def value_of(reference: str) -> str:
            value = self.commons.values.get(self._proxy.key_of(reference))
            if value is None:
                raise Failure(f"the secret for the header {header.name} is gone, or does not fit in a header")
            return value

        return PLACEHOLDER.sub(lambda match: value_of(match[1]), header.value).encode()


def is_within(address: IPv4Address, ranges: tuple[IPv4Network, ...]) -> bool:
    return any(address in one for one in ranges)
