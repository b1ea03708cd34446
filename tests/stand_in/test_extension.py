"""AgentENV's hooks, as an extension sees them."""

import json

import httpx
import pytest

from aenv_cli.errors import Conflict, InvalidInput, LimitExceeded, RemoteError
from tests.support.extension import serving_extension
from tests.support.node import STAND_IN, kill_and_wait, scratch_node

VPN = {"vpn": {"network": "tëam a"}}


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    with serving_extension() as extension:
        env = STAND_IN | {"AENV_CUSTOM_EXTENSION_URL": extension.url, "AENV_READY_MACHINES": "1"}
        with scratch_node(tmp_path_factory.mktemp("extension") / "home", env, template="tiny") as node:
            yield node, extension


@pytest.fixture
def hooked(extended):
    node, extension = extended
    extension.reset()
    yield node, extension
    assert not extension.running


def test_each_machine_of_a_sandbox_is_announced_and_stopped(hooked):
    node, extension = hooked
    with node.client.start("tiny", extension_params=VPN) as sandbox:
        saved = sandbox.snapshot()
        sandbox.pause()
        sandbox.resume()
        with sandbox.fork(1)[0] as child:
            assert extension.running.keys() == {
                (one, extension.latest[one]) for one in (sandbox.id, child.id)
            }
        sandbox.rollback(saved)
    with node.client.start(saved, cold=True) as booted:
        pass
    up, down = "start-resume", "stop"
    assert extension.hooks_of(sandbox.id) == [up, down, up, up, down, down]
    assert extension.hooks_of(child.id) == [up, down]
    assert extension.hooks_of(booted.id) == ["start-fresh", down]
    starts = [body for hook, body in extension.calls if hook != down]
    assert [body["customExtensionParams"] for body in starts] == [VPN] * 5
    assert len({body["sandboxInstanceId"] for body in starts}) == 5


def test_the_extension_says_what_a_patch_makes_of_the_parameters(hooked):
    node, extension = hooked
    sandbox = node.client.sandbox(node.out("start", "-d", "tiny", "--extension-params", json.dumps(VPN)))
    with sandbox:
        assert json.loads(node.out("extension-params", sandbox.id)) == VPN
        assert json.loads(node.out("extension-params", sandbox.id, "--patch", '{"a": 1}')) == VPN | {"a": 1}
        extension.answers["patch-params"] = (500, b"no such VPN")
        with pytest.raises(RemoteError, match="patch-params failed: status 500: no such VPN"):
            sandbox.patch_extension_params({"a": 2})
        saved = sandbox.snapshot()
        sandbox.pause()
        with pytest.raises(Conflict):
            sandbox.patch_extension_params({"a": 3})
        assert sandbox.extension_params() == VPN | {"a": 1}
    for given, expected in ((None, VPN | {"a": 1}), ({"b": 2}, {"b": 2}), ({}, {})):
        with node.client.start(saved, extension_params=given) as started:
            assert started.extension_params() == expected


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((503, b"full"), "status 503: full"),
        ((200, b"<html>"), "its answer is not valid"),
        ((200, b'{"extraBootArgs": "a\\nb"}'), "extraBootArgs"),
        (None, "disconnected"),
    ],
)
def test_a_failed_hook_fails_the_start_and_leaves_nothing(hooked, answer, words):
    node, extension = hooked
    extension.answers["start-fresh"] = answer
    with pytest.raises(RemoteError, match=words):
        node.client.start("tiny", cold=True)
    assert [hook for hook, _ in extension.calls] == ["start-fresh", "stop"]
    assert (node.client.sandboxes(), node.machines()) == ([], [])


def test_a_failed_stop_fails_nothing_and_a_failed_resume_keeps_the_sandbox(hooked):
    node, extension = hooked
    with node.client.start("tiny") as sandbox:
        extension.answers = {"stop": (500, b""), "start-resume": (500, b"")}
        sandbox.pause()
        with pytest.raises(RemoteError):
            sandbox.resume()
        extension.answers = {}
        assert sandbox.resume().state == "running"


def test_the_next_node_sends_the_stops_that_a_killed_one_owed(hooked):
    node, extension = hooked
    with node.client.start("tiny") as lasting, node.client.start("tiny") as dying:
        vmm = node.machine_pid(dying.id)
        node.kill()
        kill_and_wait(vmm)
        node.aenv("exec", lasting.id, "true")
        assert [sandbox for sandbox, _ in extension.running] == [lasting.id]


def test_parameters_are_bounded(hooked):
    with pytest.raises(LimitExceeded, match="64 KiB"):
        hooked[0].client.start("tiny", extension_params={"a": "x" * 70_000})


def test_a_node_without_an_extension_refuses_parameters(node, client, sandbox):
    with pytest.raises(InvalidInput, match="no extension"):
        client.start("tiny", extension_params=VPN)
    with pytest.raises(InvalidInput, match="no extension"):
        sandbox.patch_extension_params(VPN)
    assert sandbox.extension_params() == {}
    assert "a JSON object" in node.aenv("start", "-d", "--extension-params", "[1]", check=False).stderr


def test_agentenvs_routes_take_and_give_the_parameters(tmp_path):
    with serving_extension() as extension:
        env = STAND_IN | {"AENV_CUSTOM_EXTENSION_URL": extension.url}
        with scratch_node(tmp_path / "home", env, template="tiny") as node:
            served = node.serve()
            with httpx.Client(base_url=served.url, headers={"X-API-Key": served.api_key}) as http:
                made = http.post("/sandboxes", json={"templateID": "tiny", "customExtensionParams": VPN})
                route = f"/sandboxes/{made.json()['sandboxID']}/custom-extension-params"
                assert http.get(route).json() == VPN
                assert http.patch(route, json={"a": 1}).json() == http.get(route).json() == VPN | {"a": 1}
                refused = http.post("/sandboxes-cold", json={"image": "tiny", "extraBootArgs": "init=/x"})
                assert (refused.status_code, "boot_args_prefixes" in refused.text) == (400, True)
