"""What a caller chooses about a sandbox."""

from ipaddress import IPv4Interface
from typing import Literal

from pydantic import JsonValue

from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.network import EgressRules


class PublishedPort(Record):
    address: str
    host_port: int
    guest_port: int
    # Whether the node chose `host_port`. It then chooses anew for each start of a main process.
    is_ephemeral: bool = False


class Mount(Record):
    """A volume, or a folder of the host, at a path of the guest."""

    path: str
    # A caller gives one of these two: a volume's name or ID, or an absolute path.
    volume: str = ""
    host_path: str = ""
    read_only: bool = False
    # The folder within it that is shown, if not all of it.
    sub_path: str = ""
    # Whether an empty volume first gets what the image has at that path.
    seed: bool = False
    # Whether the volume was made for this container, and may go with it.
    is_anonymous: bool = False
    # What the node has found the volume to be.
    volume_id: str = ""
    kind: Literal["", "block", "folder"] = ""
    # The node that has a shared folder, and a host's path without its symlinks.
    node: str = ""
    real_path: str = ""
    # A fork's mount of its parent's block volume, until its start has given it a copy.
    is_inherited: bool = False

    @property
    def is_shared(self) -> bool:
        """Whether it is a folder of the host, which no snapshot holds."""
        return self.kind == "folder" or bool(self.host_path)


class Membership(Record):
    """A sandbox's place in a private network."""

    network_id: str
    network_name: str
    address: IPv4Interface
    internal: bool = False
    aliases: tuple[str, ...] = ()
    # In a copy of a network, the name by which its peers knew it in the original.
    former_name: str = ""


class SandboxOptions(Record):
    """What a caller chooses about a sandbox. Its forks inherit all but the name, ports and networks."""

    name: str = ""
    # Seconds; 0 is never.
    timeout: int = 300
    on_timeout: Literal["pause", "pause-disk", "kill"] = "pause"
    auto_resume: bool = False
    # Seconds of idleness after which the node pauses it; 0 is never.
    idle_pause: int = 0
    # Seconds after which a paused sandbox is removed; None keeps it.
    paused_retention: int | None = None
    metadata: dict[str, str] = {}
    env: dict[str, str] = {}
    egress: EgressRules = EgressRules()
    ports: tuple[PublishedPort, ...] = ()
    networks: tuple[Membership, ...] = ()
    mounts: tuple[Mount, ...] = ()
    # Whether envd, and the other ports, demand a token.
    secure: bool = False
    private_ports: bool = False
    # Whether each command is followed by a snapshot.
    record: bool = False
    # For the operator's extension, and for the guest's kernel at each boot.
    extension_params: dict[str, JsonValue] = {}
    boot_args: str = ""
    # Settings that only the API's own layer acts on.
    extra: dict[str, JsonValue] = {}

    @property
    def folders_node(self) -> str:
        """The node that has its shared folders, and that it therefore cannot leave. "" if it has none."""
        return next((one.node for one in self.mounts if one.is_shared), "")

    @property
    def network_ids(self) -> set[str]:
        return {one.network_id for one in self.networks}

    def membership(self, network_id: str) -> Membership | None:
        return next((one for one in self.networks if one.network_id == network_id), None)

    @property
    def is_internal(self) -> bool:
        """Whether it is on private networks of which none has a way out."""
        return bool(self.networks) and all(one.internal for one in self.networks)

    @property
    def egress_in_force(self) -> EgressRules:
        return EgressRules.parse(internet=False) if self.is_internal else self.egress

    def without_networks(self) -> "SandboxOptions":
        """Leaving an internal network opens no way out."""
        return (
            self.model_copy(update={"networks": (), "egress": self.egress_in_force})
            if self.networks
            else self
        )

    def for_fork(self, timeout: int | None) -> "SandboxOptions":
        timeout = self.timeout if timeout is None else timeout
        mounts = tuple(mount.but(is_inherited=mount.kind == "block") for mount in self.mounts)
        fresh = {"name": "", "ports": (), "timeout": timeout, "mounts": mounts}
        return self.without_networks().model_copy(update=fresh)
