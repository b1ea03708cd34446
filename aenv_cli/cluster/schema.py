"""What etcd holds, and under which keys. docs/cluster.md describes it."""

from datetime import datetime
from typing import TypeVar

from pydantic import ValidationError

from aenv_cli.architectures import Architecture
from aenv_cli.cluster.etcd import Item
from aenv_cli.errors import CorruptData
from aenv_cli.registry.manifest import Platform, Record
from aenv_cli.runtime.records import Sandbox, SnapshotKind

R = TypeVar("R", bound=Record)

LAYOUT_VERSION = 1
# A cluster gets it with its first project or private network. It keeps nodes of older releases out.
LAYOUT_WITH_PROJECTS = 2

CONFIG = "cluster"
NODES, ALIVE, NODES_CHANGED = "nodes/", "alive/", "nodes-changed"
SANDBOXES, OWNED, SANDBOX_NAMES = "sandboxes/", "owned/", "sandbox-names/"
# etcd sorts a whole range to read it backwards, so each direction has an index of its own.
OLDEST, NEWEST = "oldest/", "newest/"
LIBRARY, LIBRARY_CHANGED, LIBRARY_SHRANK = "library/", "library-changed", "library-shrank"
PROJECTS = "projects"
SECRETS, SECRETS_CHANGED, SECRETS_KEY = "secrets/", "secrets-changed", "secrets-key"
# Below a project's prefix, beside its own `sandboxes/`, `oldest/` and `newest/`.
LIVE, STARTING, ADMITTED = "live/", "starting/", "admitted"
VOLUMES, VOLUME_NAMES, VOLUME_CLAIMS = "volumes/", "volume-names/", "volume-claims/"
NETWORKS, NETWORK_MEMBERS = "networks/", "network-members/"
LOCKS, PINS = "locks/", "pins/"


class ClusterConfig(Record):
    """Written once, by the first node."""

    version: int = LAYOUT_VERSION
    id: str
    # Nodes prove to each other that they can read it.
    secret: str
    store: str


class Member(Record):
    id: str
    url: str
    hostname: str
    # For the architecture that it gives a sandbox which asks for none.
    platform: Platform
    lease_seconds: int
    cordoned: bool = False
    # The newest that it reads.
    layout: int = LAYOUT_VERSION
    other_platforms: tuple[Platform, ...] = ()

    def platform_for(self, architecture: Architecture) -> Platform | None:
        platforms = (self.platform, *self.other_platforms)
        return next((one for one in platforms if one.architecture == architecture), None)


class Stored(Record):
    """A snapshot in the store, with what its manifest does not say."""

    id: str
    root: str
    kind: SnapshotKind = "internal"
    project: str = ""
    sandbox_id: str = ""
    source: str = ""
    size: int = 0
    cache_key: str | None = None


class Saved(Record):
    """What a sandbox comes back from on another node."""

    snapshot: Stored
    salvage: Stored | None = None
    taken_at: datetime
    platform: Platform | None = None
    architecture: Architecture = Architecture.AMD64

    @property
    def ids(self) -> tuple[str, str | None]:
        return self.snapshot.id, self.salvage.id if self.salvage else None


class Entry(Record):
    node: str
    # The fencing token. It grows with each change of owner.
    token: int = 1
    sandbox: Sandbox
    saved: Saved | None = None
    # Its node died with the only copy. It is found again if that node comes back.
    lost: bool = False

    @property
    def shown(self) -> Sandbox:
        """The sandbox as the API reports it."""
        sandbox = self.sandbox.but(node=self.node, stored_id=self.saved.snapshot.id if self.saved else "")
        if not self.lost:
            return sandbox
        has_folders = sandbox.options.folders_node
        why = "which has its shared folders" if has_folders else "before it had a durable snapshot"
        reason = f"lost with node {self.node}, {why}"
        return sandbox.but(state="crashed", idle=False, crash_reason=reason, crash_cause="node_lost")


def parse(model: type[R], item: Item) -> R:
    try:
        return model.model_validate_json(item.value)
    except ValidationError as error:
        raise CorruptData(
            f"cannot read {item.key} in etcd: {error.errors()[0]['msg']}",
            hint="give the cluster an etcd_prefix that nothing else writes to",
        ) from None


def project_prefix(project: str) -> str:
    """The operator's indexes, which have no prefix, list every project's sandboxes."""
    return f"project/{project}/" if project else ""


def owned_key(node: str, sandbox_id: str = "") -> str:
    return f"{OWNED}{node}/{sandbox_id}"


def members_prefix(network_id: str, node: str = "") -> str:
    return f"{NETWORK_MEMBERS}{network_id}/{node}/" if node else f"{NETWORK_MEMBERS}{network_id}/"


_MIRROR = str.maketrans("0123456789abcdef", "fedcba9876543210")


def order_key(started: datetime, sandbox_id: str, *, newest_first: bool) -> str:
    position = f"{round(started.timestamp() * 1000):012x}-{sandbox_id}"
    return NEWEST + position.translate(_MIRROR) if newest_first else OLDEST + position
