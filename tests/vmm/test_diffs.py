import os
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv_cli.overlaybd import Chain, Layer, LayerWriter
from aenv_cli.runtime.vmm.firecracker import diffs
from aenv_cli.runtime.vmm.pagemap import PAGE

PAGES = 600
SIZE = PAGES * PAGE


@given(st.lists(st.tuples(st.integers(0, PAGES - 1), st.integers(1, 300), st.integers(0, 2)), max_size=8))
def test_a_diff_changes_the_pages_that_it_holds_and_stores_no_zeros(writes):
    if not diffs.keeps_holes(Path(tempfile.gettempdir())):
        pytest.skip("the temporary folder's file system does not keep holes exactly")
    expected, content = bytearray(b"\xff" * SIZE), {}
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile() as diff:
        diff.truncate(SIZE)
        for first, count, byte in writes:
            for page in range(first, min(first + count, PAGES)):
                content[page] = byte
                expected[page * PAGE : (page + 1) * PAGE] = data = bytes([byte]) * PAGE
                os.pwrite(diff.fileno(), data, page * PAGE)
        lower, upper = (Path(name, str(uuid.uuid4())) for _ in range(2))
        with LayerWriter(lower, uuid=lower.name, parent_uuid=None, size=SIZE) as layer:
            layer.add(0, b"\xff" * SIZE)
        with LayerWriter(upper, uuid=upper.name, parent_uuid=lower.name, size=SIZE) as layer:
            diffs.write_layer(diff.fileno(), layer)
            assert layer.data_bytes == PAGE * sum(map(bool, content.values()))
        found = bytearray(SIZE)
        with Layer.open(lower) as below, Layer.open(upper) as above:
            Chain([below, above]).read_into(0, memoryview(found))
        assert found == expected
