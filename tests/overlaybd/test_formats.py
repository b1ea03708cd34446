import hashlib
import random
import struct
import tarfile
from pathlib import Path
from uuid import uuid4

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aenv_cli.errors import AenvError, CorruptData, Incompatible, InvalidInput
from aenv_cli.overlaybd import Chain, Layer, LayerWriter, WritableLayer
from aenv_cli.overlaybd.journal import journal_path
from tests.support.layers import MemorySource, exported, in_tar, write_layer

REAL_LAYER = Path(__file__).parents[3] / "shared/overlaybd/ext4_64.tar.gz"
MIB = 1 << 20
A, B, ZERO = (bytes([value]) * 4096 for value in b"ab\0")


def writer(path, size=MIB):
    return LayerWriter(path, uuid=str(uuid4()), parent_uuid=None, size=size)


def writable(path, size=64 * MIB, **options):
    return WritableLayer.create(path, uuid=str(uuid4()), parent_uuid=None, size=size, lower=None, **options)


@pytest.mark.skipif(not REAL_LAYER.exists(), reason="upstream's base layer, ext4_64.tar.gz, is not here")
def test_upstreams_base_layer_reads_to_its_known_hash(tmp_path):
    with tarfile.open(REAL_LAYER) as archive:
        (path := tmp_path / "layer").write_bytes(archive.extractfile(archive.getmembers()[0]).read())
    for blob in (path.read_bytes(), exported(path)):
        chain = Chain([Layer(MemorySource(blob))])
        digest = hashlib.sha256(chain.read_at(0, 64 * MIB)).hexdigest()
        assert digest == "a7405d1545c7bdb63e3d5233a1ce3e34a2564eb8269bfb125202168fb1bdc596"
    chain.export(image := tmp_path / "raw")
    assert (image.stat().st_size, image.stat().st_blocks * 512 < 32 * MIB) == (64 << 30, True)


def test_scattered_pages_and_zeros_stack(tmp_path):
    lower = write_layer(tmp_path, MIB, {0: A * 4})
    with writer(tmp_path / "upper") as upper:
        upper.add_scattered(np.array([0, 16384]), np.array([4096, 4096]), np.frombuffer(B + B, np.uint64))
        upper.add_zeros(np.array([8192]), np.array([4096]))
        assert not upper.path.exists()
    chain = Chain([Layer.open(lower), Layer.open(upper.path)])
    assert chain.read_at(0, 24576) == B + A + ZERO + A + B + ZERO
    assert chain.extents() == [(0, 8192), (12288, 8192)]
    assert chain.read_at(MIB - 1, 100) == b"\0"


def test_ranges_longer_than_a_mapping_and_chains_deeper_than_a_tag(tmp_path):
    data = random.Random(0).randbytes(17 * MIB)
    paths = [write_layer(tmp_path, len(data), {0: data})]
    paths += [write_layer(tmp_path, len(data), {n * 512: bytes([n % 256]) * 1024}) for n in range(300)]
    top = b"".join(bytes([n % 256]) * 512 for n in (*range(300), 299))
    assert Chain([Layer.open(path) for path in paths]).read_at(0, len(data)) == top + data[len(top) :]


@pytest.mark.parametrize("ranges", [[(1, A)], [(0, b"x")], [(MIB, A)], [(-4096, A)], [(0, A), (512, A)]])
def test_a_bad_range_leaves_no_file(tmp_path, ranges):
    with pytest.raises(InvalidInput), writer(tmp_path / "layer") as layer:
        for offset, data in ranges:
            layer.add(offset, data)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("offset", "value", "error"),
    [
        pytest.param(-4096, 0, CorruptData, id="magic"),
        pytest.param(-4096 + 28, 2, CorruptData, id="unsealed"),
        pytest.param(-4096 + 32, 1 << 40, CorruptData, id="index offset"),
        pytest.param(-4096 + 40, 1 << 60, CorruptData, id="index size"),
        pytest.param(-4096 + 132, 2, Incompatible, id="version"),
        pytest.param(12288 + 8, 0, CorruptData, id="mapping in the header"),
        pytest.param(12288 + 8, (1 << 55) - 1, CorruptData, id="mapping past the end"),
        pytest.param(12288 + 16, 8 << 50, CorruptData, id="overlap"),
    ],
)
def test_a_bad_index_is_refused(tmp_path, offset, value, error):
    blob = bytearray(write_layer(tmp_path, MIB, {0: A, 8192: B}).read_bytes())
    struct.pack_into("<Q", blob, offset, value)
    with pytest.raises(error, match="cannot read the layer"):
        Layer(MemorySource(bytes(blob)))


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    path = write_layer(tmp_path_factory.mktemp("forms"), 12288, {0: A, 8192: B})
    return {
        "plain": path.read_bytes(),
        "zstd": exported(path, block_size=4096),
        "lz4": exported(path, algorithm="lz4"),
        "tar": in_tar(exported(path)),
    }


@settings(max_examples=1000)
@given(st.sampled_from(["plain", "zstd", "lz4", "tar"]), st.floats(0, 0.9999), st.integers(0, 255))
def test_damage_is_our_error_and_with_checksums_never_wrong_data(forms, form, where, flip):
    blob = bytearray(forms[form])
    blob[int(where * len(blob))] ^= flip
    if not flip:
        del blob[int(where * len(blob)) :]
    try:
        content = Chain([Layer(MemorySource(bytes(blob)))]).read_at(0, 12288)
    except AenvError:
        return
    assert form == "plain" or content == A + ZERO + B


def test_export_depends_on_content_alone(tmp_path):
    blobs, uuid, parent = set(), str(uuid4()), str(uuid4())
    for number, order in enumerate([(0, 4096), (4096, 0)]):
        with LayerWriter(tmp_path / str(number), uuid=uuid, parent_uuid=None, size=MIB) as layer:
            for offset in order:
                layer.add(offset, A)
        blobs.add(exported(layer.path, parent_uuid=parent))
    (blob,) = blobs
    layer = Layer(MemorySource(in_tar(blob)))
    assert (layer.uuid, layer.parent_uuid, layer.virtual_size) == (uuid, parent, MIB)


def test_overwrites_and_trims_take_no_more_space(tmp_path):
    layer = writable(tmp_path / "top", max_bytes=MIB)
    for _ in range(5):
        layer.trim(0, layer.size)
        layer.write_at(0, A * 256)
        layer.write_at(0, B * 256)
    layer.seal(sealed := tmp_path / "sealed")
    layer.discard()
    assert sealed.stat().st_blocks * 512 < 1.1 * MIB
    assert Chain([Layer.open(sealed)]).read_at(0, MIB + 4096) == B * 256 + ZERO
    assert list(tmp_path.iterdir()) == [sealed]


def test_recovery_stops_at_a_torn_log(tmp_path):
    layer = writable(tmp_path / "top")
    layer.write_at(0, A)
    layer.flush()
    layer.write_at(8192, B)
    layer.close()
    log = journal_path(layer.path)
    log.write_bytes(log.read_bytes()[:-1])
    recovered = WritableLayer.recover(layer.path)
    assert recovered.read_at(0, 12288) == A + ZERO + ZERO
    recovered.discard()
