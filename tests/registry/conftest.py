import shutil
import uuid
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from aenv_cli.registry.access import Access
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.objects import ObjectStore, open_store
from tests.registry.front import front_of
from tests.registry.hosts import LOCAL, Host
from tests.support.servers import Certificate, registry_server, s3_server


@pytest.fixture
def new_host(tmp_path):
    with ExitStack() as stack:

        def make() -> Host:
            folder = tmp_path / uuid.uuid4().hex
            stack.callback(shutil.rmtree, folder)
            return Host(folder, stack.enter_context(LayerStore(folder / "layers").lease()))

        yield make


@pytest.fixture
def host(new_host):
    return new_host()


@pytest.fixture
def other(new_host):
    return new_host()


@pytest.fixture
def name():
    """A repository or a prefix that no other test uses."""
    return uuid.uuid4().hex[:12]


def _running(server, tmp_path_factory, **options):
    folder = tmp_path_factory.mktemp("server")
    with server(folder, **options) as running:
        yield running
    shutil.rmtree(folder)


@pytest.fixture(scope="package")
def registry(tmp_path_factory):
    yield from _running(registry_server, tmp_path_factory)


@pytest.fixture(scope="package")
def basic_registry(tmp_path_factory):
    yield from _running(registry_server, tmp_path_factory, auth="basic")


@pytest.fixture(scope="package")
def token_registry(tmp_path_factory):
    yield from _running(registry_server, tmp_path_factory, auth="token")


@pytest.fixture(scope="package")
def certificate(tmp_path_factory):
    return Certificate.create(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="package")
def tls_registry(tmp_path_factory, certificate):
    yield from _running(registry_server, tmp_path_factory, tls=certificate)


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    yield from _running(s3_server, tmp_path_factory)


@pytest.fixture
def front(registry):
    with front_of(registry.host) as front:
        yield front


@dataclass
class Store:
    url: str
    access: Access
    objects: ObjectStore

    def keys(self, folder: str) -> list[str]:
        return sorted(entry.key for entry in self.objects.entries(f"{folder}/"))


@pytest.fixture(params=["directory", "s3"])
def store(request, tmp_path, name):
    """An empty store of each kind, under a prefix that needs quoting."""
    url, access = f"file://{tmp_path}/a b+ü%20/{name}", LOCAL
    if request.param == "s3":
        url, access = f"s3://bucket/a b+ü%20/{name}", Access(env=request.getfixturevalue("s3").env)
    return Store(url, access, open_store(url, access))
