import pytest

from tests.faults.rig import rig_at
from tests.support.node import STAND_IN


@pytest.fixture(scope="module")
def stand_in_rig(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AENV_VMM", STAND_IN["AENV_VMM"])
        with rig_at(tmp_path_factory.mktemp("networks") / "home") as rig:
            yield rig


@pytest.fixture
def rig(stand_in_rig):
    yield stand_in_rig
    stand_in_rig.clear()
    for network in stand_in_rig.client.networks.list():
        stand_in_rig.client.networks.remove(network)
    stand_in_rig.assert_sound()
