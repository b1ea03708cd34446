"""What the samples hold from home 4 and cluster 2 on: volumes, a project with a key, and a secret."""

from collections.abc import AsyncIterator
from pathlib import Path

import pytest

from aenv_cli.errors import Conflict
from aenv_cli.registry.access import Access
from aenv_cli.registry.convert import diff_disks
from aenv_cli.registry.manifest import Drive, HeldVolume
from aenv_cli.registry.progress import no_progress
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.records import Mount, SandboxOptions, Snapshot, new_id
from aenv_cli.runtime.snapshot.service import derive
from aenv_cli.runtime.tenancy.directory import digest_of
from aenv_cli.runtime.volumes import Claim, LocalDirectory, Volume, VolumeRecipe
from tests.support.oci import tar_of

ACCESS = Access(local_paths=True)


async def _chunks(data: bytes) -> AsyncIterator[bytes]:
    yield data


async def add_volumes(core: Core, node: Node) -> None:
    await node.volumes.create_block("empty", VolumeRecipe(size_mb=16))
    recipe = VolumeRecipe("ro", 16, tar=_chunks(tar_of({"data": b"kept\n"})))
    await node.volumes.create_block("data", recipe, labels={"run": "3"})
    await node.volumes.create_folder("shared")
    await _add_writer(core, await node.volumes.create_block("work", VolumeRecipe(from_volume="data")))


async def add_project_and_secret(node: Node, folder: Path) -> None:
    await node.projects.set("team", {"sandboxes": 2})
    _, key = await node.projects.create_key("trainer", "team")
    (folder / "key.digest").write_text(digest_of(key))
    await node.secrets.create("token", "grüß", {})


async def _add_writer(core: Core, volume: Volume) -> None:
    held = HeldVolume(**volume.model_dump(include={"id", "origin", "lease", "mode", "size_mb"}))
    content = core.snapshots.get(volume.snapshot_id).manifest.disk
    drive = Drive(name=volume.name, mount_path="/work", volume=content, holds=held)
    box = core.records.find("box")
    manifest = derive(core.snapshots.find("base").manifest, drives=(drive,))
    mount = Mount(path="/work", volume=volume.name, volume_id=volume.id, kind="block")
    writer = box.but(
        id=new_id(), snapshot_id=manifest.id, options=SandboxOptions(name="writer", mounts=(mount,))
    )
    claim = Claim(sandbox_id=writer.id, read_only=False, node=core.node_id)
    assert await LocalDirectory(core).replace(volume, volume.but(writer=writer.id), claim)
    with core.snapshots.pinning(manifest.id):
        core.snapshots.add(Snapshot(manifest=manifest, kind="internal", sandbox_id=writer.id))
        core.records.commit(writer, "paused")


async def check(core: Core, node: Node, folder: Path) -> None:
    found = [(one.name, one.kind, one.mode, one.size_mb, one.labels) for one in await node.volumes.all()]
    assert found == [
        ("data", "block", "ro", 16, {"run": "3"}),
        ("empty", "block", "exclusive", 16, {}),
        ("shared", "folder", "exclusive", 0, {}),
        ("work", "block", "exclusive", 16, {}),
    ]
    with pytest.raises(Conflict, match="mounts it"):
        await node.volumes.remove("work")
    disks = []
    for name in ("empty", "data"):
        await node.volumes.push(name, url := f"file://{folder}/pushed/{name}", ACCESS, no_progress)
        disks.append((await core.transfers.pull(url, ACCESS, eager=True)).manifest.disk)
    with core.layers.lease() as lease:
        assert [one.path for one in diff_disks(lease, *disks) if one.kind == "added"] == ["/data"]

    assert [(one.name, one.sandboxes) for one in await node.projects.all()] == [("team", 2)]
    assert (await node.projects.caller_of((folder / "key.digest").read_text())).project == "team"
    secret = await node.secrets.find("token")
    assert (await node.secrets.sealer()).unseal(secret.sealed_value, secret.id) == "grüß"
