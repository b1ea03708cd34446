"""Make a small home and store in today's formats: python -m tests.formats.make tests/formats/data/N.tar.xz

Add an archive whenever a format changes, and never replace one. Its "memory" is a pattern, not a guest's.
"""

import asyncio
import hashlib
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from uuid import uuid4

from aenv_cli.config import Home, Settings
from aenv_cli.overlaybd import LayerWriter, WritableLayer
from aenv_cli.registry.access import Access
from aenv_cli.registry.convert import convert_layer, empty_disk
from aenv_cli.registry.layers import LayerStore, Lease, RemoteBlob
from aenv_cli.registry.manifest import Frozen, ImageConfig, LayerChain, Manifest, Platform
from aenv_cli.registry.remote import Remotes
from aenv_cli.registry.stores import push_snapshot
from aenv_cli.runtime.containers.log import Cursor, Log
from aenv_cli.runtime.containers.saved import with_main
from aenv_cli.runtime.coordinator import Standalone
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.history import Removal
from aenv_cli.runtime.history.models import Step
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.private_networks import PrivateNetwork
from aenv_cli.runtime.records import MainProcess, MainSpec, Sandbox, SandboxOptions, Snapshot, new_id, now
from aenv_cli.runtime.snapshot.service import derive
from aenv_cli.runtime.storage import open_chain
from aenv_cli.runtime.storage.recovery import DiskRecord, own_workspace
from tests.formats import services
from tests.support.oci import digest_of, tar_of

_SIZE = 16 << 20


def archives_in(folder: str = "") -> list[Path]:
    """List the kept archives, oldest first."""
    found = (Path(__file__).with_name("data") / folder).glob("*.tar.xz")
    return sorted(found, key=lambda path: int(path.name.removesuffix(".tar.xz")))


def unpack(archive: Path, folder: Path) -> Home:
    subprocess.run(["tar", "-x", "--no-same-owner", "-f", archive, "-C", folder], check=True)
    return Home.at(folder / "home")


def digests(manifest: Manifest, home: Home) -> list[str]:
    found = []
    for volume in manifest.chains:
        with open_chain(volume, layers_dir=home.layers, remotes_dir=home.remotes) as chain:
            found.append(hashlib.sha256(chain.read_at(0, volume.size)).hexdigest())
    return found


def _with_file(lease: Lease, disk: LayerChain, name: str, scratch: Path) -> LayerChain:
    (scratch / name).write_bytes(tar := tar_of({name: f"This is {name}.\n".encode()}))
    return convert_layer(lease, disk, digest_of(tar), scratch / name, lambda _: None)


def _frozen(lease: Lease) -> Frozen:
    lease.hold(layer := str(uuid4()))
    with LayerWriter(lease.layers.path(layer), uuid=layer, parent_uuid=None, size=_SIZE) as writer:
        writer.add(8192, bytes(range(256)) * 16)
        writer.add_zeros([0], [4096])
    platform = Platform(vmm="qemu", version="0.0.0", state_format="0.0", accelerator="emulation", cpu="none")
    return Frozen(
        platform=platform, memory=LayerChain(size=_SIZE, layers=(layer,)), device_state=b"\0\xffstate"
    )


async def _fill_catalog(home: Home, scratch: Path) -> Manifest:
    async with Core.open(home, Settings()) as core:
        with core.layers.lease() as lease:
            disk = _with_file(lease, empty_disk(lease, _SIZE), "first", scratch)
            config = ImageConfig(env={"GREETING": "grüß"}, cmd=("/first",))
            base = Manifest(id=new_id(), created=now(), config=config, cpus=1, memory_mb=16, disk=disk)
            disk = _with_file(lease, disk, "second", scratch)
            saved = derive(base, parent=base.id, disk=disk, frozen=_frozen(lease))
            core.snapshots.add(Snapshot(manifest=base, kind="template", names=("base",)))
            core.snapshots.add(Snapshot(manifest=saved, kind="snapshot", names=("saved",)))
        options = SandboxOptions(name="box", metadata={"run": "1"}, egress=EgressRules.parse(internet=False))
        size = {"cpus": 1, "memory_mb": 16, "disk_mb": 16, "created_at": now(), "started_at": now()}
        ids = {"id": new_id(), "template_id": base.id, "snapshot_id": saved.id}
        core.records.commit(Sandbox(options=options, state="paused", **ids, **size), "paused")
        _add_container(core, base, size)
        node = Node(core, Standalone())
        await services.add_volumes(core, node)
        await services.add_project_and_secret(node, scratch)
        core.catalog.set_meta("boot_id", "an earlier boot")
    return saved


def _add_container(core: Core, base: Manifest, size: dict) -> None:
    """A container that has exited, with its logs, its history and its network. Sample 1 has none."""
    sandbox_id = new_id()
    main = MainProcess(spec=MainSpec(argv=("/first", "grüß"), memory_limit=1 << 20), runs=1).exited(3)
    log = Log(core.home.output / sandbox_id, 0, 1 << 20)
    log.append("stdout", b"out\n", Cursor(1, 4))
    log.append("stderr", b"err\n", Cursor(1, 8))
    stopped = with_main(derive(base.as_origin(), parent=base.id, labels={"run": "2"}), main, log)
    core.snapshots.add(Snapshot(manifest=stopped, kind="snapshot", names=("stopped",)))
    ids = {"id": sandbox_id, "template_id": base.id, "snapshot_id": stopped.id}
    options = SandboxOptions(name="job", record=True)
    core.records.commit(Sandbox(options=options, state="paused", main=main, **ids, **size), "stopped")
    step = Step(number=1, command_id="c1", command="false", started_at=now(), status=1, cause="exited")
    core.history.put(sandbox_id, step)
    core.history.add_removal(Removal(sandbox_id=new_id(), name="gone", time=now(), cause="expired"))
    network = PrivateNetwork(id="0" * 64, name="project", created_at=now(), internal=True)
    core.catalog.set_meta(f"network:{network.key}", network.model_dump_json())


def _leave_writable_layer(home: Home, disk: LayerChain) -> None:
    record = DiskRecord(name="gone-disk0", volume=disk, top=str(uuid4()))
    with own_workspace(home.layers) as workspace:
        workspace.save(record)
        top = WritableLayer.create(
            workspace.layer_path(record), uuid=record.top, parent_uuid=disk.layers[-1], size=_SIZE, lower=None
        )
        top.write_at(0, b"unsealed".ljust(512))
        top.close()


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return None if member.name.endswith(("-reserve", ".lock")) else member


def make(archive: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        home = Home.at(scratch / "home")
        saved = asyncio.run(_fill_catalog(home, scratch))
        # A push records where the layers went, so it is made from a copy of them.
        with LayerStore(shutil.copytree(home.layers, scratch / "copy")).lease() as lease:
            url, remotes = f"file://{scratch}/store/saved", Remotes(scratch / "remotes")
            push_snapshot(saved, url, lease, Access(local_paths=True), remotes=remotes)
        copy = RemoteBlob(location="s3://bucket/prefix", digest=digest_of(b""), size=1)
        LayerStore(home.layers).add_copy(saved.disk.layers[0], copy)
        _leave_writable_layer(home, saved.disk)
        home.config_file.write_text("version = 1\nmemory_mb = 256\n")
        (scratch / "digests.json").write_text(json.dumps(digests(saved, home)))
        with tarfile.open(archive, "x:xz") as tar:
            for name in ("home", "store", "digests.json", "key.digest"):
                tar.add(scratch / name, name, filter=anonymous)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
