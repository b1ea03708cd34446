"""The IDs and names of the copies that the node makes of volumes, for a fork or a start from a snapshot."""

import hashlib
import re

from aenv_cli.registry.manifest import Drive, HeldVolume
from aenv_cli.runtime.catalog.volumes import Volume
from aenv_cli.runtime.records import COMPOSE_PROJECT, NAME_LIMIT, Sandbox, new_id, now, without_compose_labels


def copy_id(sandbox: Sandbox, volume_id: str, held: HeldVolume | None) -> str:
    """Those who must get the same copy arrive at the same ID: the members of a network's copy do."""
    copied_networks = [one.network_id for one in sandbox.options.networks if one.former_name]
    if held and held.mode == "ro":
        scope = f"project {sandbox.project} {held.lease}"
    else:
        scope = min(copied_networks, default=sandbox.id)
    return hashlib.sha256(f"{volume_id} {scope}".encode()).hexdigest()[:20]


def copies_of(drive: Drive, sandbox: Sandbox, volume_id: str) -> list[Volume]:
    """Return the copy's record under each name that it may have, the best first."""
    held = drive.holds
    assert held
    stem = re.sub(r"-[0-9a-f]{12}$", "", drive.name)[: NAME_LIMIT - 13]
    plain = Volume(
        id=volume_id,
        name=f"{stem}-{volume_id[:12]}",
        project=sandbox.project,
        kind="block",
        created_at=now(),
        labels=without_compose_labels(held.labels),
        mode=held.mode,
        size_mb=held.size_mb,
        source=drive.name,
        origin=held.origin,
        lease=new_id(),
        made_for=sandbox.id,
    )
    # In the copy of a Compose project, it is that project's volume, and goes with its `down -v`.
    old, new = held.labels.get(COMPOSE_PROJECT), sandbox.options.metadata.get(COMPOSE_PROJECT)
    if not (old and new and old != new):
        return [plain]
    name = f"{new}_{drive.name.removeprefix(f'{old}_')}"
    return [plain.but(name=name, labels=held.labels | {COMPOSE_PROJECT: new}), plain]
