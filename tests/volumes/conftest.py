import pytest

from tests.support.node import SMALL, scratch_node


@pytest.fixture(scope="package")
def shared_node(tmp_path_factory):
    with scratch_node(tmp_path_factory.mktemp("volumes") / "home", SMALL, template="tiny") as shared:
        shared.served = shared.serve()
        yield shared


@pytest.fixture
def node(shared_node):
    yield shared_node
    client = shared_node.client
    for info in client.sandboxes():
        client.sandbox(info.id).remove()
    for snapshot in client.snapshots("snapshot"):
        client.remove_snapshot(snapshot)
    client.volumes.prune(every=True)
    assert client.volumes.list() == []
    assert "Traceback" not in shared_node.log()


@pytest.fixture
def client(node):
    return node.client
