import pytest

from tests.support.node import scratch_node


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    """One node for all tests that leave it running, in a home whose path has a space and an accent."""
    with scratch_node(tmp_path_factory.mktemp("cli") / "aenv hôme") as shared:
        shared.aenv("pull", "tiny", "--mem", "256")
        yield shared


@pytest.fixture
def sandbox(node):
    with node.client.start("tiny") as started:
        yield started
