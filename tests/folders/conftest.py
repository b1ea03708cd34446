import os

import pytest

from tests.support.node import SMALL
from tests.support.sdks import live_server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    size = {} if "AENV_MEMORY_MB" in os.environ else SMALL
    with live_server(tmp_path_factory.mktemp("folders") / "home", size, template="tiny") as one:
        yield one


@pytest.fixture
def client(server):
    yield server.node.client
    server.remove_sandboxes()
