import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest

from aenv_cli.errors import GuestUnresponsive
from aenv_cli.runtime.agent.folders import SLOTS, FolderChannel
from aenv_cli.runtime.agent.wire import Frame, Type
from aenv_cli.runtime.folders.fuse import Opcode
from tests.support.node import CHECKOUT
from tests.support.sizes import at_full_size

UNSHARE = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]


@pytest.mark.parametrize(("seed", "count"), [(0, 5000), at_full_size(1, 300_000)])
def test_no_request_gets_beyond_its_folder(tmp_path, seed, count):
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, to shut the fuzzer in")
    command = [*UNSHARE, sys.executable, "-m", "tests.folders.fuzz", tmp_path, str(seed), str(count)]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    # Otherwise some requests never get past the first check.
    assert set(json.loads(done.stdout)) == {one.name for one in Opcode}


@pytest.mark.parametrize(
    "frames",
    [
        pytest.param([(Type.DATA, SLOTS, b"")], id="no such slot"),
        pytest.param([(Type.DATA, 0, b"")] * 2, id="a slot that is taken"),
        pytest.param([(Type.DATA, 0x8000, bytes(64 << 10))] * 3, id="a request without an end"),
        pytest.param([(Type.EOF, 0, b"")], id="a confirmation of nothing"),
        pytest.param([(Type.EXIT, 0, b"")], id="another kind of frame"),
    ],
)
def test_a_guest_cannot_make_the_node_hold_more_than_its_slots(frames):
    channel = FolderChannel(Mock(), Mock())
    *allowed, last = (Frame(1, 0, *one) for one in frames)
    for frame in allowed:
        channel.receive(frame)
    with pytest.raises(GuestUnresponsive):
        channel.receive(last)
