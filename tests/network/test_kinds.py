"""The kinds of network short of TAP, and how one is chosen."""

import asyncio
import os
import socket

import pytest

from aenv_cli.errors import MissingDependency, Unsupported
from aenv_cli.runtime.network import TAP_NAME, EgressRules, Link, Network, kernel, probe
from tests.network.harness import ALL, SUBNET, WEB, only
from tests.support.netns import needs_namespaces


@pytest.fixture
def unprivileged(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)


def start(tmp_path, mode, keep=()):
    options = {"open_to_guests": (), "subnet": SUBNET, "pool_size": 1, "user_mode_available": True}
    return Network.start(mode=mode, run_dir=tmp_path, keep=keep, **options)


def test_without_root_there_is_a_fallback_with_its_reason(unprivileged):
    kind, reason = probe("auto", True)
    assert kind == "user" and "root" in reason and "host's services" in reason
    assert probe("auto", False)[0] == "none"
    with pytest.raises(MissingDependency, match="root"):
        probe("tap", True)
    with pytest.raises(Unsupported, match="QEMU"):
        probe("user", False)


def test_user_mode_is_only_on_or_off_even_after_a_restart(unprivileged, tmp_path):
    async def scenario():
        network = await start(tmp_path, "auto")
        assert await network.attach("on", EgressRules()) == Link("user", None, restricted=False)
        assert await network.attach("off", only()) == Link("user", None, restricted=True)
        for rules in (only(WEB), only("web.test"), EgressRules.parse([], [WEB])):
            with pytest.raises(Unsupported, match="on or off"):
                await network.attach("ruled", rules)
        network = await start(tmp_path, "auto", keep=["on", "off"])
        await network.update("off", EgressRules.parse([], [ALL, WEB]))
        for name, rules in (("on", only()), ("off", EgressRules())):
            with pytest.raises(Unsupported, match="while it runs"):
                await network.update(name, rules)
        await network.stop()

    asyncio.run(scenario())
    assert not any(tmp_path.glob("network/*"))


def test_no_network_takes_denials_and_refuses_allowances(unprivileged, tmp_path):
    async def scenario():
        network = await start(tmp_path, "none")
        link = await network.attach("a", EgressRules.parse([], [WEB]), needs_tap=True)
        assert link == Link("none", None, restricted=True)
        with pytest.raises(Unsupported, match="switched off"):
            network.check(only(WEB))
        await network.stop()

    asyncio.run(scenario())


@needs_namespaces
def test_no_network_still_gives_root_a_tap_device_that_leads_nowhere(host, start_node, tmp_path):
    node = start_node(mode="none")
    assert node.attach("a").kind == "none"
    link = node.attach("b", needs_tap=True)
    assert (link.kind, link.restricted) == ("tap", True)
    os.close(link.open_tap())
    with kernel.inside(link.namespace):
        assert [name for _, name in socket.if_nameindex()] == ["lo", TAP_NAME]
    assert host.run("nft", "list", "ruleset").stdout == ""
    node.stop()
    assert not any(tmp_path.glob("home/network/*"))
