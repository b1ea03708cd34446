"""Random writes, trims, seals and crashes, compared with a bytearray."""

import io
import random
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock
from uuid import uuid4

from hypothesis import given, settings
from hypothesis import strategies as st

from aenv_cli.overlaybd import Chain, Layer, WritableLayer, compact, export_layer, extents
from tests.support.layers import MemorySource

SIZE = 64 * 1024
places = st.builds(
    lambda n, unit: min(n * unit, SIZE), st.integers(0, 128), st.sampled_from([512, 4096, 509])
)
steps = st.tuples(st.sampled_from(["write", "write", "trim", "seal", "crash"]), places, places)


@settings(max_examples=150)
@given(st.lists(steps, max_size=30), st.sampled_from(["lz4", "zstd"]), st.integers(0, 5))
def test_layers_behave_like_a_byte_array(script, algorithm, cut):
    model, noise, layers = bytearray(SIZE), random.Random(0), []
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(extents, "_ZONE_BITS", 14))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def new_top(lower):
            return WritableLayer.create(
                folder / "top", uuid=str(uuid4()), parent_uuid=None, size=SIZE, lower=lower
            )

        top = new_top(None)
        for verb, one, other in [*script, ("seal", 0, 0)]:
            start, end = sorted((one, other))
            if verb == "write":
                model[start:end] = data = noise.randbytes(end - start)
                top.write_at(start, data)
            elif verb == "trim":
                model[start:end] = bytes(end - start)
                top.trim(start, end - start)
            elif verb == "crash":
                top.close()
                top = WritableLayer.recover(top.path, lower=top.lower)
            else:
                top.seal(folder / top.uuid)
                layers.append(stack.enter_context(Layer.open(folder / top.uuid)))
                top = new_top(Chain(layers[-1:], base=top.lower))
            assert top.read_at(0, SIZE) == model
            assert top.read_at(start // 3, end) == model[start // 3 :][:end]
        top.discard()

        Chain(layers).export(folder / "raw")
        assert (folder / "raw").read_bytes() == model

        cut %= len(layers)
        compact(layers[cut:], folder / "merged", uuid=str(uuid4()), parent_uuid=None, drop_zeros=cut == 0)
        merged = stack.enter_context(Layer.open(folder / "merged"))
        assert Chain([*layers[:cut], merged]).read_at(0, SIZE) == model

        exported = []
        for layer in layers:
            export_layer(layer, blob := io.BytesIO(), algorithm=algorithm, block_size=4096)
            exported.append(Layer(MemorySource(blob.getvalue())))
        assert Chain(exported).read_at(0, SIZE) == model
