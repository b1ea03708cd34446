import shutil

import pytest

from tests.faults.rig import rig_at


@pytest.fixture(scope="package")
def seed(tmp_path_factory):
    """A stopped home that has `tiny`, so that only one test waits for a boot."""
    root = tmp_path_factory.mktemp("seed") / "home"
    with rig_at(root) as rig:
        rig.client.pull("tiny")
    yield root
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def shared_rig(seed, tmp_path_factory):
    root = tmp_path_factory.mktemp("rig") / "home"
    with rig_at(root, seed) as rig:
        yield rig
    shutil.rmtree(root)


@pytest.fixture
def rig(shared_rig):
    yield shared_rig
    shared_rig.clear()
