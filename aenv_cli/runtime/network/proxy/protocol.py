"""What the node and the proxy say to each other: a line of JSON, and a line in answer."""

from ipaddress import IPv4Address
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, Field

from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.network.journal import Entry
from aenv_cli.runtime.network.rules import EgressRules

LINE_LIMIT = 1 << 28


class Assignment(Record):
    """One machine that the proxy serves."""

    namespace: Path
    rules: EgressRules
    # The addresses that its allowed names have opened so far.
    opened: frozenset[IPv4Address] = frozenset()


class Surroundings(Record):
    """How the proxy resolves names as the guests' name server does."""

    resolv_conf: Path
    host_address: IPv4Address
    opened_names: frozenset[str]


class Supplies(Record):
    """What only the proxy's memory may hold."""

    authority_seed: bytes = Field(default=b"", repr=False)
    # By `ProxyRules.key_of`, and a SOCKS password by its sealed form.
    values: dict[str, str] = Field(default={}, repr=False)


class Request(Record):
    """The proxy applies the parts that are there, in this order."""

    model_config = ConfigDict(hide_input_in_errors=True)

    surroundings: Surroundings | None = None
    supplies: Supplies | None = None
    # By the machine's name. None ends its service.
    machines: dict[str, Assignment | None] = {}


class Reply(Record):
    version: Literal[1] = 1
    # The machines that it serves, if the request had `surroundings`.
    machines: tuple[str, ...] = ()
    # What each machine has done since the last reply.
    entries: dict[str, list[Entry]] = {}
    error: str = ""
