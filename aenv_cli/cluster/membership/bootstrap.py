"""Founding a cluster or joining one, and the checks that keep a node out of the wrong one."""

import json
import secrets

from aenv_cli.cluster import schema
from aenv_cli.cluster.etcd import Etcd, Json
from aenv_cli.cluster.membership.members import Members
from aenv_cli.cluster.schema import CONFIG, LAYOUT_VERSION, LAYOUT_WITH_PROJECTS, ClusterConfig
from aenv_cli.config import Home, Settings
from aenv_cli.errors import Conflict, Incompatible, InvalidInput
from aenv_cli.files import read_text, write_atomically
from aenv_cli.registry.reference import parse_store
from aenv_cli.runtime.records import new_id
from aenv_cli.runtime.snapshot.transfers import NODE_ACCESS


async def found_or_join(etcd: Etcd, home: Home, settings: Settings) -> ClusterConfig:
    if not settings.store:
        raise InvalidInput("a cluster needs a store", hint="add --store s3://BUCKET/PREFIX")
    store = parse_store(settings.store, NODE_ACCESS)
    joined = read_text(home.cluster_file).strip() if home.cluster_file.exists() else ""
    if not joined:
        founded = ClusterConfig(id=new_id(), secret=secrets.token_hex(32), store=store)
        await etcd.commit([etcd.put(CONFIG, founded.model_dump_json())], only_if=[etcd.is_at(CONFIG, 0)])
    item = await etcd.get(CONFIG)
    if item and (version := _version_of(item.value)) not in (LAYOUT_VERSION, LAYOUT_WITH_PROJECTS):
        raise Incompatible(
            f"the cluster's layout in etcd has version {version}, "
            f"and this aenv reads up to {LAYOUT_WITH_PROJECTS}",
            hint="upgrade aenv, or choose another etcd_prefix",
        )
    config = schema.parse(ClusterConfig, item) if item else None
    if config is None or joined not in ("", config.id):
        raise Conflict(
            f"{home.root} belongs to cluster {joined}, which is not the one in this etcd",
            hint=f"check --etcd and etcd_prefix; if that cluster is gone, delete {home.cluster_file}",
        )
    if config.store != store:
        raise Conflict(f"the cluster's store is {config.store}, not {store}", hint="give that to --store")
    if not joined:
        write_atomically(home.cluster_file, f"{config.id}\n".encode())
    return config


async def closing_to_older_nodes(etcd: Etcd, members: Members, what: str) -> list[Json]:
    """Return the writes that go with the first of `what`, which an older node would drop from a sandbox."""
    item = await etcd.get(CONFIG)
    assert item
    config = schema.parse(ClusterConfig, item)
    if config.version >= LAYOUT_WITH_PROJECTS:
        return []
    await members.refresh()
    if older := [one.id for one in members.alive if one.layout < LAYOUT_WITH_PROJECTS]:
        raise Incompatible(
            f"node {older[0]} runs a release that knows no {what}", hint="upgrade every node first"
        )
    return [etcd.put(CONFIG, config.model_copy(update={"version": LAYOUT_WITH_PROJECTS}).model_dump_json())]


def _version_of(document: bytes) -> object:
    try:
        return json.loads(document)["version"]
    except (ValueError, KeyError, TypeError):
        return "unknown"
