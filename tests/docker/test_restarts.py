"""Restart policies."""

import pytest

from aenv_cli.runtime.records import MainProcess, MainSpec
from tests.network.harness import eventually


@pytest.mark.parametrize(
    ("spec", "process", "expected"),
    [
        ({}, {"exit_code": 1}, False),
        ({"restart": "always"}, {}, True),
        ({"restart": "always"}, {"is_halted": True}, False),
        ({"restart": "always"}, {"status": "created"}, False),
        ({"restart": "on-failure"}, {}, False),
        ({"restart": "on-failure"}, {"exit_code": 1, "restarts": 99}, True),
        ({"restart": "on-failure", "restart_limit": 2}, {"exit_code": 1, "restarts": 1}, True),
        ({"restart": "on-failure", "restart_limit": 2}, {"exit_code": 1, "restarts": 2}, False),
    ],
)
def test_which_ends_are_followed_by_a_restart(spec, process, expected):
    main = MainProcess(spec=MainSpec(argv=("x",), **spec), **{"status": "exited", **process})
    assert main.awaits_restart == expected


def test_a_container_that_fails_once_comes_back_and_stays_stopped_when_told_to(engine, image):
    script = "test -e /ran || { touch /ran; exit 3; }; echo again; exec sleep 86400"
    container = engine.containers.run(
        image, ["sh", "-c", script], detach=True, restart_policy={"Name": "unless-stopped"}
    )
    try:
        eventually(lambda: container.logs() == b"again\n", 120)
        container.stop(timeout=0)
        container.reload()
        assert (container.status, container.attrs["RestartCount"]) == ("exited", 1)
    finally:
        container.remove(force=True)
