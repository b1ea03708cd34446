"""The agent inside a snapshot of the release goes on working, and what it lacks is refused with a way out."""

from pathlib import Path

import pytest

from aenv_cli.errors import Incompatible, InvalidInput
from tests.cli.test_copy import described
from tests.support.guests import fill, sh
from tests.support.node import AENV, SMALL, scratch_node
from tests.upgrade.release import Installation

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("older-agent")
    with scratch_node(folder / "home", SMALL) as node:
        node.use(Installation(folder / "release").aenv)
        node.client.start("tiny", name="old", timeout=0).exec("echo kept >/note")
        node.client.sandbox("old").snapshot("saved")
        node.use(AENV)
        node.aenv("daemon", "restart")
        yield node


def test_limits_causes_and_the_history_need_no_new_agent(node):
    old = node.client.sandbox("old")
    assert old.exec("printf 0123456789", max_output=4).stdout == b"0189"
    assert old.exec("sleep 99", timeout=0.5).cause == "timed_out"
    assert [step.cause for step in old.history().steps] == ["exited", "timed_out"]


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(lambda client, old: old.session().run("true"), id="shell"),
        pytest.param(lambda client, old: old.processes(), id="top"),
        pytest.param(lambda client, old: old.attach("0123456789ab"), id="attach"),
        pytest.param(lambda client, old: old.exec("true", merge_output=True), id="merge"),
        pytest.param(lambda client, old: client.start("saved", main="true"), id="main"),
        pytest.param(
            lambda client, old: client.start("saved", volumes=[f"{Path(__file__).parent}:/v:ro"]), id="folder"
        ),
    ],
)
def test_what_it_lacks_is_refused(node, call):
    with pytest.raises(Incompatible, match="older aenv") as caught:
        call(node.client, node.client.sandbox("old"))
    assert "--cold" in caught.value.hint
    assert [(one.name, one.state) for one in node.client.sandboxes()] == [("old", "running")]


def test_a_large_change_is_saved_whole(node):
    with node.client.start("saved") as copy:
        fill(copy, "/data", 40)
        expected = sh(copy, "md5sum /data")
        snapshot = copy.snapshot()
        assert snapshot.size > 2 * (40 << 20)
        copy.pause()
        assert sh(copy, "md5sum /data") == expected
    node.client.remove_snapshot(snapshot)


def test_a_cold_start_brings_the_new_agent_to_its_disk(node):
    with node.client.start("saved", cold=True) as booted:
        assert booted.session().run("cat /note").text == "kept\n"


def test_its_template_takes_a_volume_and_its_snapshot_does_once_it_boots(node):
    client, mounts = node.client, {"/v": node.client.volumes.create("work", size_mb=16)}
    with client.start("tiny", volumes=mounts) as fresh:
        sh(fresh, "echo written >/v/a")
    with pytest.raises(InvalidInput, match="holds running processes") as caught:
        client.start("saved", volumes=mounts)
    assert "--cold" in caught.value.hint
    with client.start("saved", cold=True, volumes=mounts) as booted:
        assert sh(booted, "cat /note /v/a").split() == ["kept", "written"]


def test_a_tree_is_copied_both_ways_without_batches(node, tmp_path):
    (tmp_path / "tree/inner").mkdir(parents=True)
    for number in range(40):
        (tmp_path / f"tree/inner/{number}").write_text("x" * number)
    (tmp_path / "tree/link").symlink_to("inner")
    files = node.client.sandbox("old").files
    files.upload(tmp_path / "tree", "/tree")
    files.download("/tree", tmp_path / "back")
    assert described(tmp_path / "back") == described(tmp_path / "tree")
