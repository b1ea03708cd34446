"""Snapshots that were damaged in their store, and requests past the node's own limits."""

import base64
import json

import pytest

from aenv_cli.errors import AenvError, InvalidInput, LimitExceeded
from aenv_cli.runtime.records import NAME_LIMIT, new_id
from aenv_cli.runtime.sandbox.service import FORK_LIMIT
from aenv_cli.runtime.templates.recipes import CPU_RANGE, DISK_MB_RANGE, MEMORY_MB_RANGE


@pytest.fixture(scope="module")
def store(shared_rig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    shared_rig.client.push("tiny", f"file://{folder}/whole", prefetch=False)
    return folder


def cut_state(manifest):
    state = base64.urlsafe_b64decode(manifest["frozen"]["device_state"])
    manifest["frozen"]["device_state"] = base64.urlsafe_b64encode(state[: len(state) // 2]).decode()


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(cut_state, id="half of the device state"),
        pytest.param(lambda manifest: manifest.update(cpus=100_000), id="too many CPUs"),
        pytest.param(lambda manifest: manifest.update(memory_mb=1 << 40), id="too much memory"),
        pytest.param(lambda manifest: manifest.update(memory_mb=512), id="more memory than was saved"),
        pytest.param(lambda manifest: manifest["disk"].update(size=1001), id="a disk of an odd size"),
    ],
)
def test_damaged_snapshot_is_refused_and_leaves_nothing(rig, store, damage):
    (path,) = store.glob("**/whole.json")
    stored = json.loads(path.read_text())
    stored["manifest"]["id"] = new_id()
    damage(stored["manifest"])
    path.with_name("damaged.json").write_text(json.dumps(stored))
    with pytest.raises(AenvError) as caught:
        rig.start(f"file://{store}/damaged")
    assert "\n" not in caught.value.message
    assert "Traceback" not in rig.node.log()
    assert rig.client.sandboxes() == rig.processes("vmm") == list(rig.home.run.glob("machines/*")) == []


@pytest.mark.parametrize(
    ("option", "limit"),
    [("cpus", CPU_RANGE[1]), ("memory_mb", MEMORY_MB_RANGE[1]), ("disk_mb", DISK_MB_RANGE[1])],
)
def test_size_past_its_limit_is_refused_by_name(rig, option, limit):
    with pytest.raises(InvalidInput) as caught:
        rig.start(**{option: limit + 1})
    assert str(limit) in caught.value.hint


def test_name_and_fork_past_their_limits_are_refused_by_name(rig):
    with pytest.raises(InvalidInput) as caught:
        rig.start(name="n" * (NAME_LIMIT + 1))
    assert str(NAME_LIMIT) in caught.value.hint
    with pytest.raises(LimitExceeded, match=str(FORK_LIMIT)):
        rig.start().fork(FORK_LIMIT + 1)
