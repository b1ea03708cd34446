"""Founding a cluster or joining one, and the checks that keep a node out of the wrong one."""

import json
import secrets

from aenv_cli.cluster import layout
from aenv_cli.cluster.etcd import Etcd
from aenv_cli.cluster.layout import CHARTER, LAYOUT_VERSION, Charter
from aenv_cli.config import Home, Settings
from aenv_cli.errors import Conflict, Incompatible, InvalidInput
from aenv_cli.files import read_text, write_atomically
from aenv_cli.registry.reference import parse_store
from aenv_cli.runtime.records import new_id
from aenv_cli.runtime.transfers import NODE_ACCESS


async def sign_charter(etcd: Etcd, home: Home, settings: Settings) -> Charter:
    if not settings.store:
        raise InvalidInput("a cluster needs a store", hint="add --store s3://BUCKET/PREFIX")
    store = parse_store(settings.store, NODE_ACCESS)
    joined = read_text(home.cluster_file).strip() if home.cluster_file.exists() else ""
    if not joined:
        founded = Charter(id=new_id(), secret=secrets.token_hex(32), store=store)
        await etcd.commit([etcd.put(CHARTER, founded.model_dump_json())], only_if=[etcd.is_at(CHARTER, 0)])
    item = await etcd.get(CHARTER)
    if item and (version := _version_of(item.value)) != LAYOUT_VERSION:
        raise Incompatible(
            f"the cluster's layout in etcd has version {version}, and this aenv reads {LAYOUT_VERSION}",
            hint="upgrade aenv, or choose another etcd_prefix",
        )
    charter = layout.parse(Charter, item) if item else None
    if charter is None or joined not in ("", charter.id):
        raise Conflict(
            f"{home.root} belongs to cluster {joined}, which is not the one in this etcd",
            hint=f"check --etcd and etcd_prefix; if that cluster is gone, delete {home.cluster_file}",
        )
    if charter.store != store:
        raise Conflict(f"the cluster's store is {charter.store}, not {store}", hint="give that to --store")
    write_atomically(home.cluster_file, f"{charter.id}\n".encode())
    return charter


def _version_of(document: bytes) -> object:
    try:
        return json.loads(document)["version"]
    except (ValueError, KeyError, TypeError):
        return "unknown"
