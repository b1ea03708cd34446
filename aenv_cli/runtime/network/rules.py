"""A sandbox's own egress rules, with the meaning of E2B's `allowOut` and `denyOut`."""

import functools
import re
from collections.abc import Sequence
from ipaddress import IPv4Network, collapse_addresses, ip_network
from typing import Self

from aenv_cli.errors import InvalidInput, LimitExceeded
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.network.proxy_rules import ProxyRules

MAX_RULES = 4096
MAX_NAME_LENGTH = 253
EVERYTHING = "0.0.0.0/0"
WEB_PORTS = (80, 443)
_ALL_RANGES = (IPv4Network(EVERYTHING),)

_LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
# The last label is not a number, or a mistyped address would pass for a name.
_DOMAIN = re.compile(rf"(?:{_LABEL}\.)*(?![0-9]+\Z){_LABEL}")


class EgressRules(Record):
    """Allow beats deny. What neither names is reachable, if the node lets guests reach it at all."""

    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    # Addresses that are open while a domain is allowed. With any list here, even an empty one, the guest may
    # have its addresses from elsewhere than the node's name server.
    name_servers: tuple[str, ...] | None = None
    proxy: ProxyRules | None = None

    @classmethod
    def parse(
        cls, allow: Sequence[str] | None = None, deny: Sequence[str] | None = None, internet: bool = True
    ) -> Self:
        """Validate a user's lists. Entries keep their order and spelling, as the API shows them again."""
        allow, deny = allow or (), [*(deny or ()), *(() if internet else (EVERYTHING,))]
        rules = cls(allow=_distinct(allow, "allowOut"), deny=_distinct(deny, "denyOut"))
        for entry in rules.deny:
            if not _is_range(entry):
                raise InvalidInput(
                    f"cannot deny {entry[:80]!r}: it is not an address or a CIDR range",
                    hint=f"to rule by domain, deny {EVERYTHING} and allow the domains that are needed",
                )
        for entry in rules.allow:
            if _is_range(entry):
                continue
            if domain_name(entry.removeprefix("*.")) is None:
                raise InvalidInput(
                    f"cannot allow {entry[:80]!r}: it is not an address, a CIDR range or a domain",
                    hint="write 203.0.113.7, 203.0.113.0/24, example.com or *.example.com, with no port",
                )
            if not rules.denies_everything:
                raise InvalidInput(
                    f"cannot allow the domain {entry!r} while all other traffic is allowed too",
                    hint=f"add {EVERYTHING} (ALL_TRAFFIC) to denyOut",
                )
        return rules

    @property
    def has_lists(self) -> bool:
        """Whether a caller chose `allow` and `deny`, even as empty."""
        return not self.model_fields_set.isdisjoint({"allow", "deny"})

    @property
    def allowed_ranges(self) -> tuple[IPv4Network, ...]:
        return _ranges(self.allow + (self.name_servers or ()) if self.allows_domains else self.allow)

    @property
    def allows_domains(self) -> bool:
        return _has_domain(self.allow)

    @property
    def uses_proxy(self) -> bool:
        return self.proxy is not None or self.allows_domains

    @property
    def denied_ranges(self) -> tuple[IPv4Network, ...]:
        return _ranges(self.deny)

    @property
    def denies_everything(self) -> bool:
        """Whether only the allow list is reachable."""
        return self.denied_ranges == _ALL_RANGES


class AllowedNames:
    """The domains of an allow list, ready to be asked at each DNS query."""

    def __init__(self, rules: EgressRules) -> None:
        domains = [entry for entry in rules.allow if not _is_range(entry)]
        self._exact = {domain_name(entry) for entry in domains if not entry.startswith("*.")}
        self._parents = {domain_name(entry[2:]) for entry in domains if entry.startswith("*.")}

    def __contains__(self, name: str) -> bool:
        # The pattern also rules out a dot inside a label, which would pass for a separator below.
        if not _DOMAIN.fullmatch(name):
            return False
        labels = name.split(".")
        parents = (".".join(labels[start:]) for start in range(1, len(labels)))
        return name in self._exact or not self._parents.isdisjoint(parents)


def domain_name(text: str) -> str | None:
    """Return a domain as DNS spells it (lower case, ASCII, no final dot), or None if it is not one."""
    if len(text) > MAX_NAME_LENGTH + 1:
        return None
    try:
        name = text.lower().removesuffix(".").encode("idna").decode()
    except UnicodeError:
        return None
    return name if len(name) <= MAX_NAME_LENGTH and _DOMAIN.fullmatch(name) else None


def _distinct(entries: Sequence[str], field: str) -> tuple[str, ...]:
    if len(entries) > MAX_RULES:
        raise LimitExceeded(
            f"{field} has {len(entries)} entries; the limit is {MAX_RULES}",
            hint="merge addresses into ranges, and domains into *.domain",
        )
    return tuple(dict.fromkeys(entry.strip() for entry in entries))


def _is_range(entry: str) -> bool:
    try:
        ip_network(entry, strict=False)
    except ValueError:
        return False
    return True


# A start asks several times, and forks share their parent's lists.
@functools.lru_cache(maxsize=16)
def _has_domain(entries: tuple[str, ...]) -> bool:
    return not all(map(_is_range, entries))


@functools.lru_cache(maxsize=16)
def _ranges(entries: tuple[str, ...]) -> tuple[IPv4Network, ...]:
    # Guests have no IPv6, so its ranges change nothing.
    networks = (ip_network(entry, strict=False) for entry in entries if _is_range(entry))
    return tuple(collapse_addresses(network for network in networks if isinstance(network, IPv4Network)))
