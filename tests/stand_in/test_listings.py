"""What a node's counts and listings show."""

import httpx
import pytest

from tests.support.docker import engine_of


@pytest.fixture
def api(node, client):
    client.status()
    with httpx.Client(
        transport=httpx.HTTPTransport(uds=str(node.home.socket)), base_url="http://node"
    ) as api:
        yield api


def test_a_stopped_container_is_not_counted_as_paused(node, client, api, sandbox):
    def counts():
        status, metrics = client.status()["sandboxes"], api.get("/metrics").text
        assert all(f'aenv_sandboxes{{state="{state}"}} {n}.0' in metrics for state, n in status.items())
        assert api.get("/nodes").json()[0]["sandboxPausedCount"] == status["paused"]
        return status["paused"], status["stopped"]

    paused, stopped = counts()
    sandbox.pause()
    with engine_of(node) as engine:
        container = engine.containers.create("tiny", "true")
        try:
            assert counts() == (paused + 1, stopped + 1)
        finally:
            container.remove()


def test_a_template_that_is_pulled_under_more_names_is_listed_under_each(node, client, api):
    tiny = client.pull("tiny").id
    try:
        for name in ("later", "last"):
            node.aenv("pull", "-d", "tiny", "--name", name)
            assert node.out("template", "watch", name) == tiny
        (names,) = [one["names"] for one in api.get("/v2/templates").json() if "tiny" in one["names"]]
        assert sorted(names) == ["last", "later", "tiny"]
    finally:
        for name in ("later", "last"):
            api.delete(f"/templates/{name}")
    assert client.snapshot("tiny").id == tiny
