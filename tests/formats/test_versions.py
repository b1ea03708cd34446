"""What every earlier version wrote still opens, and what a later one writes is refused."""

import asyncio
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from aenv_cli.config import Home, Settings
from aenv_cli.errors import Incompatible
from aenv_cli.registry.access import Access
from aenv_cli.registry.convert import diff_disks
from aenv_cli.runtime.containers.log import Log
from aenv_cli.runtime.containers.saved import saved_in
from aenv_cli.runtime.coordinator import Standalone
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.network import EgressRules
from aenv_cli.runtime.node import Node
from aenv_cli.runtime.private_networks.directory import CatalogDirectory
from aenv_cli.runtime.storage import open_chain, recover_disks
from aenv_cli.runtime.volumes import VolumeRecipe
from tests.formats import services
from tests.formats.make import archives_in, digests, unpack

ARCHIVES = archives_in()


def with_core(home: Home, act):
    async def run():
        async with Core.open(home, Settings.load(home)) as core:
            return await act(core)

    return asyncio.run(run())


def pull_from_store(folder: Path, *, eager: bool):
    home = Home.at(folder / "other")
    url, access = f"file://{folder}/store/saved", Access(local_paths=True)
    return home, with_core(home, lambda core: core.transfers.pull(url, access, eager=eager))


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_earlier_home_opens(archive, tmp_path):
    home = unpack(archive, tmp_path)

    async def inspect(core):
        base, saved, box = core.snapshots.find("base"), core.snapshots.find("saved"), core.records.find("box")
        assert (box.state, box.snapshot_id, box.options.metadata) == ("paused", saved.id, {"run": "1"})
        assert box.options.egress == EgressRules.parse(internet=False)
        assert (saved.manifest.parent, saved.manifest.config.env) == (base.id, {"GREETING": "grüß"})
        assert saved.manifest.frozen.device_state == b"\0\xffstate"
        assert digests(saved.manifest, home) == json.loads((tmp_path / "digests.json").read_text())
        with core.layers.lease() as lease:
            changes = diff_disks(lease, base.manifest.disk, saved.manifest.disk)
        assert [change.path for change in changes if change.kind == "added"] == ["/second"]
        assert (await Node(core, Standalone()).fsck.run()).problems == ()

    with_core(home, inspect)
    (disk,) = recover_disks(home.layers).values()
    with open_chain(disk, layers_dir=home.layers, remotes_dir=home.remotes) as chain:
        assert chain.read_at(0, 8) == b"unsealed"


@pytest.mark.parametrize("archive", ARCHIVES[1:], ids=lambda path: path.name)
def test_earlier_container_opens_with_its_logs_and_its_history(archive, tmp_path):
    async def inspect(core):
        job, stopped = core.records.find("job"), core.snapshots.find("stopped").manifest
        assert (job.status, job.main.exit_code, job.main.spec.argv) == ("exited", 3, ("/first", "grüß"))
        log = Log(core.home.output / job.id, 0, 1 << 20)
        assert [entry[1:] for entry in log.read(0, log.end)[0]] == [
            ("stdout", b"out\n"),
            ("stderr", b"err\n"),
        ]
        assert (saved_in(stopped).process, saved_in(stopped).records()) == (job.main, log.newest(1 << 20))
        assert (stopped.labels, stopped.origin.disk) == ({"run": "2"}, stopped.disk)
        assert [(step.command, step.status) for step in core.history.steps(job.id)] == [("false", 1)]
        assert core.history.removal("gone").cause == "expired"
        (network,) = await CatalogDirectory(core).all()
        assert (network.name, network.internal) == ("project", True)

    with_core(unpack(archive, tmp_path), inspect)


@pytest.mark.parametrize("archive", ARCHIVES[:3], ids=lambda path: path.name)
def test_a_home_from_before_volumes_takes_one(archive, tmp_path):
    home = unpack(archive, tmp_path)
    recipe = VolumeRecipe(image="base")
    made = with_core(home, lambda core: Node(core, Standalone()).volumes.create_block("work", recipe))

    async def inspect(core):
        assert core.catalog.volumes.all() == [made]
        content, base = core.snapshots.get(made.snapshot_id), core.snapshots.find("base")
        assert content.manifest.layers == base.manifest.layers
        assert (await Node(core, Standalone()).fsck.run()).problems == ()

    with_core(home, inspect)


@pytest.mark.parametrize("archive", ARCHIVES[3:], ids=lambda path: path.name)
def test_earlier_volumes_projects_and_secrets_open(archive, tmp_path):
    async def inspect(core):
        writer, work = core.records.find("writer"), core.catalog.volumes.named("work")
        (drive,) = core.snapshots.get(writer.snapshot_id).manifest.drives
        assert (work.writer, work.id, work.lease) == (writer.id, drive.holds.id, drive.holds.lease)
        await services.check(core, Node(core, Standalone()), tmp_path)

    with_core(unpack(archive, tmp_path), inspect)


@pytest.mark.parametrize("eager", [False, True], ids=["lazy", "eager"])
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda path: path.name)
def test_earlier_store_opens(archive, eager, tmp_path):
    unpack(archive, tmp_path)
    home, pulled = pull_from_store(tmp_path, eager=eager)
    assert digests(pulled.manifest, home) == json.loads((tmp_path / "digests.json").read_text())


def edit(folder: Path, pattern: str, old: bytes, new: bytes, *, occurrence: int = 0) -> None:
    for path in (paths := list(folder.glob(pattern))):
        data = path.read_bytes()
        found = list(re.finditer(old, data, re.DOTALL))[occurrence]
        path.write_bytes(data[: found.start()] + found.expand(new) + data[found.end() :])
    assert paths


def use_everything(folder: Path) -> None:
    async def read(core):
        saved = core.snapshots.find("saved").manifest
        digests(saved, core.home)
        core.layers.copies(saved.disk.layers[0])

    with_core(Home.at(folder / "home"), read)
    pull_from_store(folder, eager=False)


_IN_JSON = (rb'"version": ?\d+', b'"version":99')


@pytest.mark.parametrize(
    ("pattern", "change", "occurrence"),
    [
        pytest.param("home/config.toml", (rb"version = \d+", b"version = 99"), 0, id="settings"),
        pytest.param("home/layers/*.lsmt", (rb"(LSMT\x00.{127})\x01", rb"\1c"), -1, id="layer"),
        pytest.param("home/layers/*.origin", _IN_JSON, 0, id="remote copy"),
        pytest.param("home/layers/writable/*/*.json", _IN_JSON, 0, id="writable disk"),
        pytest.param("store/**/saved.json", _IN_JSON, 0, id="stored snapshot"),
        pytest.param(
            "store/**/saved.json", (rb'("manifest":\{"version":)\d+', rb"\g<1>99"), 0, id="manifest"
        ),
    ],
)
def test_newer_format_is_refused(tmp_path, pattern, change, occurrence):
    unpack(ARCHIVES[-1], tmp_path)
    edit(tmp_path, pattern, *change, occurrence=occurrence)
    with pytest.raises(Incompatible) as caught:
        use_everything(tmp_path)
    assert caught.value.hint == "upgrade aenv"


def test_newer_catalog_is_refused_and_left_as_it_is(tmp_path):
    home = unpack(ARCHIVES[-1], tmp_path)
    with closing(sqlite3.connect(home.catalog)) as catalog:
        catalog.execute("PRAGMA user_version = 99")
    before = home.catalog.read_bytes()
    with pytest.raises(Incompatible, match="has format 99"):
        use_everything(tmp_path)
    assert home.catalog.read_bytes() == before
