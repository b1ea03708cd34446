import random

import pytest

from aenv_cli.errors import CorruptData
from aenv_cli.runtime.vmm.qemu_state import pack, unpack

STATE = b"QEVM" + random.Random(0).randbytes(2000) + bytes(200_000)
PACKED = pack(STATE)


@pytest.mark.parametrize("stored", [PACKED, STATE], ids=["packed", "plain"])
def test_both_forms_give_the_state(stored):
    assert unpack(stored) == STATE


@pytest.mark.parametrize(
    "stored",
    [
        pytest.param(b"", id="empty"),
        pytest.param(PACKED[:-1], id="cut"),
        pytest.param(PACKED[:1000] + bytes([PACKED[1000] ^ 1]) + PACKED[1001:], id="a flipped bit"),
        pytest.param(pack(bytes(17 << 20)), id="huge"),
    ],
)
def test_damage_is_named(stored):
    with pytest.raises(CorruptData, match="device state is damaged"):
        unpack(stored)
