"""kill -9 at each step that touches a block volume. It keeps one writer, and all that was acknowledged."""

import itertools
from contextlib import suppress

import pytest

from aenv_cli.client import Sandbox
from aenv_cli.errors import AenvError, Conflict, NotFound
from tests.support.guests import eventually, sh

_SAVE = ("before-flush-volumes", "before-seal", "after-seal", "after-add", "after-sync-layers")
STEPS = {
    "create": ("before-convert", "after-add", "before-add-volume", "after-add-volume"),
    "start": ("after-claim", "after-add", "after-attach", "after-launch", "after-commit"),
    "remove": (*_SAVE, "after-save-volume", "after-withdraw"),
    "copy": (*_SAVE, "after-save-volume", "after-add-volume"),
    "pause": ("after-flush-volumes", "after-seal", "before-commit", "after-commit"),
    "fork": ("after-seal", "after-commit", "after-add-volume", "after-launch"),
}
CASES = [
    (operation, step, victim)
    for victim in ("node", "storage", "vmm")
    for operation, steps in STEPS.items()
    for step in steps
    if victim == "node" or operation != "create"
]
_NUMBERS = itertools.count()


def pytest_generate_tests(metafunc):
    """Without --long, one skipped case stands for all."""
    if "case" in metafunc.fixturenames:
        metafunc.parametrize(
            "case", CASES if metafunc.config.getoption("--long") else CASES[:1], ids="-".join
        )


def read(sandbox: Sandbox) -> str:
    """A sandbox that has crashed is resumed. The node may notice the crash only now."""
    with suppress(AenvError):
        return sh(sandbox, "cat /v/a")
    eventually(lambda: sandbox.refresh().state != "running", 30)
    sandbox.resume()
    return sh(sandbox, "cat /v/a")


def content_of(rig, volume: str) -> str:
    with rig.start(volumes={"/v": volume}) as sandbox:
        return sh(sandbox, "cat /v/a")


@pytest.mark.long
def test_crash_at_a_step(rig, tmp_path, case):
    operation, step, victim = case
    client, mounts, text = rig.client, {"/v": "work"}, f"number {next(_NUMBERS)}"
    (tmp_path / "a").write_text(text)
    client.volumes.create("work", size_mb=16, from_folder=tmp_path)
    text += " changed"
    if operation == "create":
        (tmp_path / "a").write_text(text)
    writer = rig.start(volumes=mounts)
    sh(writer, f"printf '{text}' >/v/a; sync")
    if operation == "start":
        writer.remove()
    act = {
        "create": lambda: client.volumes.create("made", size_mb=16, from_folder=tmp_path),
        "start": lambda: rig.start(volumes=mounts),
        "remove": writer.remove,
        "copy": lambda: client.volumes.create("made", from_volume="work"),
        "pause": writer.pause,
        "fork": writer.fork,
    }[operation]

    acknowledged = False
    with rig.at(step, lambda: rig.kill(victim)), suppress(AenvError):
        act()
        acknowledged = True

    sandboxes = [client.sandbox(info.id) for info in client.sandboxes()]
    writers = [one for one in sandboxes if one.info.volumes["/v"] == "work"]
    if operation in ("start", "remove"):
        assert len(writers) in ({int(operation == "start")} if acknowledged else {0, 1})
        assert sandboxes == writers
        text = check_one_writer(rig, writers, text)
    else:
        assert [one.id for one in writers] == [writer.id]
        for sandbox in sandboxes:
            assert read(sandbox) == text
            sandbox.remove()
    assert content_of(rig, "work") == text
    try:
        assert content_of(rig, "made") == text
    except NotFound:
        assert not (acknowledged and operation in ("create", "copy"))
    client.collect()
    for copy in client.volumes.list():  # Those without content have gone with that collection.
        assert not copy.made_for or content_of(rig, copy.name) == text
    rig.assert_sound()


def check_one_writer(rig, survivors: list[Sandbox], text: str) -> str:
    """Let a rival try to write, and remove everyone. Return what the volume must hold then."""
    try:
        rival = rig.start(volumes={"/v": "work"})
    except Conflict:
        (survivor,) = survivors
        assert read(survivor) == text
    else:
        assert sh(rival, "cat /v/a; printf rival >/v/a") == text
        text = "rival"
        for survivor in survivors:  # Its removal had given the volume back.
            assert survivor.refresh().state == "crashed"
            with pytest.raises(Conflict, match=f"sandbox {rival.id} writes to it"):
                survivor.resume()
        rival.remove()
    for survivor in survivors:
        survivor.remove()
    return text
