import pytest

from tests.support.debian import TAG, debian_layout
from tests.support.oci import push_to
from tests.support.servers import registry_server, s3_server


@pytest.fixture(scope="package")
def registry(tmp_path_factory):
    with registry_server(tmp_path_factory.mktemp("registry")) as server:
        yield server


@pytest.fixture(scope="package")
def debian(registry):
    return push_to(registry, f"oci:{debian_layout()}:{TAG}", f"debian:{TAG}")


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server
