"""A new node joins the cluster that each earlier version left in etcd and in its store."""

import asyncio
import json

import pytest

from aenv_cli.bench.etcd import ScratchEtcd
from aenv_cli.cluster.cluster import Cluster
from aenv_cli.cluster.etcd import Etcd
from aenv_cli.cluster.scheduling.migration import Take
from aenv_cli.runtime.core import Core
from aenv_cli.runtime.network import EgressRules
from tests.formats import services
from tests.formats.make import archives_in, digests, unpack
from tests.formats.make_cluster import FOLDER, settings_for
from tests.support.etcd import needs_etcd


@needs_etcd
@pytest.mark.parametrize("archive", archives_in("cluster"), ids=lambda path: path.name)
def test_earlier_cluster_is_taken_over(archive, tmp_path):
    home = unpack(archive, tmp_path)
    is_first = archive.name == "1.tar.xz"
    keys = json.loads((tmp_path / "etcd.json").read_text())

    async def main(settings):
        etcd = Etcd(settings)
        await etcd.commit([etcd.put(key, text.replace(FOLDER, str(tmp_path))) for key, text in keys.items()])
        await etcd.close()
        async with Core.open(home, settings) as core, Cluster.join(core, "http://new.example") as cluster:
            await cluster.shared.refresh()
            base, saved = core.snapshots.find("base"), core.snapshots.find("saved")
            assert (base.kind, saved.kind) == ("template", "snapshot")
            assert core.catalog.builds.latest("base").snapshot_id == base.id
            found = await cluster.index.find("box")
            owned = await cluster.index.owned_by(found.entry.node)
            assert found in owned and len(owned) == (1 if is_first else 3)
            for way in (True, False):
                listed, _ = await cluster.index.page(lambda _: True, 10, newest_first=way, past=None)
                assert sorted(one.id for one in listed) == sorted(one.id for one in owned)

            dead_at = cluster.members.states[found.entry.node].revision
            await cluster.migrations.take(Take(sandbox_id=found.id, revision=found.revision, dead_at=dead_at))
            box = core.records.find("box")
            assert (box.state, box.snapshot_id, box.recovery) == ("paused", saved.id, "")
            # An entry leaves its defaults out, so they are part of the format.
            assert (box.options.timeout, box.options.on_timeout) == (300, "pause")
            assert (box.options.metadata, box.options.egress) == (
                {"run": "1"},
                EgressRules.parse(internet=False),
            )
            assert digests(saved.manifest, home) == json.loads((tmp_path / "digests.json").read_text())
            if not is_first:
                await services.check(core, cluster.node, tmp_path)
                assert [(one.name, one.internal) for one in await cluster.networks.all()] == [
                    ("project", True)
                ]

    with ScratchEtcd(tmp_path / "etcd") as server:
        asyncio.run(main(settings_for(server, tmp_path)))
