"""The real Compose, and the networks that it makes."""

import json

import pytest
from docker.errors import APIError, NotFound

SERVICE = {
    "image": "tiny",
    "command": "tail -f /dev/null",
    "init": True,
    "stop_grace_period": "1s",
    "healthcheck": {"test": "true", "interval": "200ms"},
}


@pytest.mark.parametrize(
    "network",
    [
        pytest.param({}, id="default"),
        pytest.param({"network_mode": "none"}, id="none", marks=pytest.mark.long),
    ],
)
def test_a_project_of_one_service(docker, engine, tmp_path, network):
    (tmp_path / "compose.yaml").write_text(json.dumps({"services": {"main": SERVICE | network}}))
    (tmp_path / "sent").write_text("both ways")

    def compose(*words):
        return docker.out("compose", "-p", "one", *words, cwd=tmp_path)

    compose("up", "--wait")
    try:
        row = json.loads(compose("ps", "--format", "json"))
        assert (row["Name"], row["State"], row["Health"]) == ("one-main-1", "running", "healthy")
        assert row["Networks"] == network.get("network_mode", "one_default")
        compose("cp", "sent", "main:/tmp/")
        said = compose("exec", "-T", "main", "sh", "-c", "cat /tmp/sent; grep -c '\tmain$' /etc/hosts; true")
        assert said == f"both ways{0 if network else 1}"
    finally:
        compose("down", "--volumes")
    assert not engine.containers.list(all=True, filters={"label": "com.docker.compose.project=one"})
    assert not engine.networks.list(names=["one_default"])


def test_a_second_member_needs_a_network_of_the_kind_tap(engine, image):
    network = engine.networks.create("closed", internal=True)
    first, second = (engine.containers.create(image, ["sleep", "86400"], network="closed") for _ in range(2))
    try:
        first.start()
        with pytest.raises(APIError, match=r"501.*run the node as root"):
            second.start()
        with pytest.raises(APIError, match="has active endpoints"):
            network.remove()
    finally:
        first.remove(force=True)
        second.remove(force=True)
        network.remove()
    with pytest.raises(NotFound, match="network closed not found"):
        engine.containers.create(image, "true", network="closed")
