import shutil

import pytest

from aenv_cli.registry.layers import LayerStore

pytest.register_assert_rewrite("tests.convert.workshop")

from tests.convert.workshop import Workshop  # noqa: E402


def _workshop(folder):
    with LayerStore(folder / "layers").lease() as lease:
        yield Workshop(lease, folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Shared, so that the empty disk is made once."""
    yield from _workshop(tmp_path_factory.mktemp("convert"))


@pytest.fixture
def own_shop(tmp_path_factory):
    yield from _workshop(tmp_path_factory.mktemp("convert"))
