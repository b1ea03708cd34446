"""A private network's record, and what a sandbox may ask of one."""

from datetime import datetime
from ipaddress import IPv4Address, IPv4Network
from typing import Literal

from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.records import NamedRecord, Sandbox


class PrivateNetwork(NamedRecord):
    version: Literal[1] = 1
    created_at: datetime
    labels: dict[str, str] = {}
    # Whether it has no way out.
    internal: bool = False
    # The default is for the networks from before they had addresses.
    subnet: IPv4Network = IPv4Network("10.89.0.0/24")
    # The ID of the network that it is a fork of, or of the snapshot that it was started from.
    copied_from: str = ""

    @property
    def gateway(self) -> IPv4Address:
        """No member gets this address, since Docker's users expect a gateway there."""
        return self.subnet[1]


class Join(Record):
    # A network's name, or the beginning of its ID.
    network: str
    aliases: tuple[str, ...] = ()
    # Empty for the first free one.
    address: str = ""


class Copy(Record):
    # The copy of the one that was asked for comes first.
    networks: tuple[PrivateNetwork, ...]
    members: tuple[Sandbox, ...]
