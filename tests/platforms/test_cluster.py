"""Placement among nodes of both architectures."""

import asyncio

import pytest

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.bench.etcd import ScratchEtcd
from aenv_cli.bench.simulation import PLATFORM, simulation
from aenv_cli.cluster.scheduling.placement import Need
from aenv_cli.errors import Busy
from tests.cluster.harness import patiently, three_nodes
from tests.platforms.conftest import FOREIGN
from tests.support.etcd import needs_etcd
from tests.support.netns import needs_namespaces
from tests.support.node import STAND_IN

pytestmark = needs_etcd

ARM64 = Architecture.ARM64
NATIVE = PLATFORM.model_copy(update={"architecture": ARM64})
EMULATED = NATIVE.model_copy(update={"vmm": "qemu", "accelerator": "emulation"})


def test_emulation_is_the_last_resort(tmp_path):
    async def scenario(url: str):
        async with simulation(url, prefix="/platforms") as cluster:

            async def chosen(**need) -> set:
                return set(await cluster.placement.spread(Need(architecture=ARM64, **need), 20))

            await cluster.add_nodes(2)
            with pytest.raises(Busy, match="which is for linux/arm64"):
                await chosen(can_boot=True)
            emulating = set(await cluster.add_nodes(1, other_platforms=(EMULATED,)))
            assert await chosen(can_boot=True) == emulating
            with pytest.raises(Busy):
                await chosen(can_boot=True, by_default=True)
            native = set(await cluster.add_nodes(1, platform=NATIVE))
            assert await chosen() == await chosen(platform=EMULATED, can_boot=True) == native
            assert await chosen(platform=EMULATED) == emulating

    with ScratchEtcd(tmp_path) as etcd:
        asyncio.run(scenario(etcd.url))


@needs_namespaces
@pytest.mark.long
def test_a_mixed_cluster_places_moves_and_recovers_each_platform(tmp_path, monkeypatch, both):
    monkeypatch.setenv("AENV_VMM", STAND_IN["AENV_VMM"])
    with three_nodes(tmp_path) as cluster:
        first, second, odd = cluster.hosts
        odd.stop()
        odd.env["AENV_PLATFORM"] = FOREIGN.platform
        cluster.heal()
        patiently(odd.remote.nodes.uncordon)

        def start(gateway, **options):
            sandbox = patiently(lambda: gateway.remote.start("tiny", timeout=0, **options))
            return (
                gateway.remote.inspect(sandbox.id)["architecture"],
                cluster.owner(sandbox.id) is odd,
                sandbox,
            )

        for _ in range(3):
            assert start(odd)[:2] == start(first, platform=FOREIGN.platform)[:2] == (FOREIGN, True)
            assert start(first)[:2] == start(odd, platform=HOST.platform)[:2] == (HOST, False)
        drained, lost = start(odd)[2], start(odd)[2]
        lost.pause(sync=True)
        patiently(lambda: first.remote.nodes.drain(odd.id))
        holder = cluster.owner(lost.id)
        holder.kill_host()
        survivor = second if holder is first else first
        assert patiently(lambda: survivor.remote.sandbox(lost.id).exec(["echo", "back"])).text == "back\n"
        assert survivor.remote.inspect(lost.id)["architecture"] == FOREIGN
        assert drained.id in {one.id for one in patiently(survivor.remote.sandboxes)}
        assert not cluster.tracebacks()
