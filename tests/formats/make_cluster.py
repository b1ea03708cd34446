"""Make a small cluster's etcd keys and store in today's formats, from the newest home that is kept.

python -m tests.formats.make_cluster tests/formats/data/cluster/N.tar.xz
"""

import asyncio
import json
import sys
import tarfile
import tempfile
from pathlib import Path

from aenv_cli.bench.etcd import ScratchEtcd
from aenv_cli.cluster.cluster import Cluster
from aenv_cli.cluster.etcd import Etcd
from aenv_cli.cluster.schema import NODES, Member
from aenv_cli.config import Settings
from aenv_cli.runtime.catalog.builds import Build
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.records import new_id, now
from tests.formats import services
from tests.formats.make import anonymous, archives_in, unpack

# Stands for the folder that the archive is unpacked in.
FOLDER = "/FOLDER"


def settings_for(etcd: ScratchEtcd, folder: Path) -> Settings:
    store = f"file://{folder}/shared"
    return Settings(etcd=(etcd.url,), store=store, network="none", vmm="qemu", accelerator="emulation")


async def _join_and_leave(folder: Path, settings: Settings) -> dict[str, str]:
    async with Core.open(unpack(archives_in()[-1], folder), settings) as core:
        made = {"snapshot_id": core.snapshots.find("base").id, "created_at": now(), "updated_at": now()}
        ids = {"id": new_id(), "template_id": new_id()}
        core.catalog.builds.put(Build(name="base", tags=("default",), status="ready", **ids, **made))
        async with Cluster.join(core, "http://node.example:8000") as cluster:
            await services.add_project_and_secret(cluster.node, folder)
    etcd = Etcd(settings)
    items = await etcd.read(etcd.under(""))
    await etcd.close()
    keys = {item.key: item.value.decode().replace(str(folder), FOLDER) for item in items}
    member = Member.model_validate_json(keys[NODES + core.node_id]).model_copy(update={"hostname": "node"})
    return keys | {NODES + core.node_id: member.model_dump_json()}


def make(archive: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, ScratchEtcd((folder := Path(scratch)) / "etcd") as etcd:
        (folder / "shared").mkdir()
        keys = asyncio.run(_join_and_leave(folder, settings_for(etcd, folder)))
        (folder / "etcd.json").write_text(json.dumps(keys, indent=1))
        with tarfile.open(archive, "x:xz") as tar:
            for name in ("etcd.json", "shared", "digests.json", "key.digest"):
                tar.add(folder / name, name, filter=anonymous)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
