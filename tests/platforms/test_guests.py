"""Real guests of the architecture that is not the host's.

These are a few of the tests of behaviour. `AENV_PLATFORM=linux/arm64 pytest tests/behaviour` runs them all.
"""

import sys

import pytest

from aenv_cli.architectures import HOST
from tests.behaviour.conftest import sandbox  # noqa: F401
from tests.behaviour.test_commands import (  # noqa: F401
    test_open_command_loses_nothing_to_a_snapshot_or_a_fork,
    test_terminal_has_its_size_and_takes_ctrl_c,
)
from tests.behaviour.test_pausing import test_sandbox_outlives_the_node  # noqa: F401
from tests.behaviour.test_snapshots import test_rollback_restores_files_and_processes_in_place  # noqa: F401
from tests.journey.test_main_job import findings
from tests.lazy.test_trimming import test_a_snapshot_holds_neither_the_cache_nor_freed_pages  # noqa: F401
from tests.platforms import tour
from tests.platforms.conftest import EMULATION, FOREIGN
from tests.support.guests import eventually, sh
from tests.support.netns import closed_world, needs_namespaces
from tests.support.node import SMALL, scratch_node
from tests.support.oci import tar_of, write_layout

SETTINGS = {**SMALL, **EMULATION, "AENV_PLATFORM": FOREIGN.platform}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with scratch_node(tmp_path_factory.mktemp("foreign") / "home", SETTINGS, template="tiny") as node:
        yield node


@pytest.fixture(scope="module")
def client(node):
    return node.client


def test_the_guest_is_of_the_other_architecture(node):
    assert node.out("run", "tiny", "--", "uname", "-m") == FOREIGN.traits.machine


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo c >/proc/sysrq-trigger", "guest_panic"),
        ("poweroff -f", "guest_power_off"),
        ("reboot -f", "guest_reboot"),
    ],
)
def test_its_end_is_told_apart(client, script, cause):
    with client.start("tiny") as doomed:
        sh(doomed, f"(sleep 0.2; {script}) >/dev/null 2>&1 &")
        eventually(lambda: doomed.refresh().state == "crashed")
        assert doomed.info.cause == cause


@pytest.mark.long
def test_several_cpus_and_much_memory_come_through_a_pause(client):
    with client.start("tiny", cpus=2, memory_mb=5000, timeout=0) as large:
        sh(large, "head -c 30000000 /dev/urandom >/dev/shm/kept; cp /dev/shm/kept /dev/shm/freed")
        before = sh(large, "rm /dev/shm/freed; nproc; md5sum /dev/shm/kept")
        assert 30e6 < large.snapshot().size < 50e6
        large.pause()
        assert before.startswith("2\n")
        assert sh(large, "nproc; md5sum /dev/shm/kept") == before


@pytest.mark.long
def test_a_build_runs_each_stage_on_its_own_platform(node, both, tmp_path):
    data = write_layout(tmp_path / "data", [tar_of({"word": b"data\n"})], architecture=FOREIGN)
    (tmp_path / "Dockerfile").write_text(
        f"""FROM --platform=$BUILDPLATFORM {both} AS compile
        ARG TARGETARCH
        RUN echo $(uname -m) $TARGETARCH >/built
        FROM {both}
        COPY --from=compile /built /
        RUN --mount=from={data},target=/d --mount=from=compile,target=/c cat /d/word /c/for >>/built
        RUN echo " $(uname -m)" >>/built
        """
    )
    node.aenv("build", tmp_path, "--platform", FOREIGN.platform, "-t", "crossed")
    expected = [HOST.traits.machine, FOREIGN, "data", HOST, FOREIGN.traits.machine]
    assert node.out("run", "crossed", "--", "cat", "/built").split() == expected


@pytest.mark.long
@needs_namespaces
def test_volumes_folders_and_private_networks_work(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    settings = SETTINGS | {"AENV_NETWORK": "tap"}
    with closed_world() as world, scratch_node(tmp_path / "home", settings, template="tiny") as node:
        host = world.add_host("198.51.100.1")
        done = host.run(sys.executable, tour.__file__, shared, env=node.environ(), timeout=280)
    assert findings(done.stdout) == tour.expected(FOREIGN.traits.machine)
