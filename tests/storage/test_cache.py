import random
import shutil
import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from aenv_cli.runtime.storage.cache import BLOCK, SEGMENT, SEGMENT_BLOCKS, DiskCache
from aenv_cli.runtime.storage.recording import MAX_RANGES, Recording

BLOCKS = 2 * SEGMENT_BLOCKS + 3
BLOBS = {key: random.Random(key).randbytes(BLOCKS * BLOCK - 100) for key in "ab"}


def put(cache, key, first, count):
    cache.put(key, first, BLOBS[key][first * BLOCK : (first + count) * BLOCK])


def cached(cache, key, offset, length):
    """Tell whether a range is cached, and check it if so."""
    expected = BLOBS[key][offset : offset + length]
    found = cache.read_into(key, offset, memoryview(buffer := bytearray(len(expected))))
    assert not found or buffer == expected
    return found


def damage(path, noise):
    """Do what a power cut may: cut the file short, or lose one of its pages."""
    with open(path, "r+b") as file:
        place = noise.choice([0, noise.randrange(path.stat().st_size + 1)])
        if noise.random() < 0.5:
            file.truncate(place)
        else:
            file.seek(place)
            file.write(bytes(min(4096, path.stat().st_size - place)))


verbs = st.sampled_from(["put", "put", "put", "restart", "crash"])


@given(st.lists(st.tuples(verbs, st.sampled_from("ab"), st.integers(0, BLOCKS - 1), st.integers(1, 70))))
def test_the_cache_never_gives_wrong_data_or_passes_its_limit(script):
    noise, limit = random.Random(0), 2 * SEGMENT
    with tempfile.TemporaryDirectory() as folder:
        cache = DiskCache(Path(folder), limit)
        for verb, key, first, count in script:
            if verb == "put":
                put(cache, key, first, count)
                assert cached(cache, key, min(first + count - 1, BLOCKS - 1) * BLOCK, BLOCK)
            else:
                for path in sorted(Path(folder).glob("*/*")) if verb == "crash" else []:
                    damage(path, noise)
                cache = DiskCache(Path(folder), limit)
            for block in range(0, BLOCKS, 2):
                cached(cache, key, block * BLOCK + 7, 2 * BLOCK)
            assert sum(path.stat().st_size for path in Path(folder).glob("*/*")) <= cache.size <= limit


def test_what_was_used_longest_ago_goes_first(tmp_path):
    cache = DiskCache(tmp_path, int(2.5 * SEGMENT))
    put(cache, "a", 0, 2 * SEGMENT_BLOCKS)
    assert cached(cache, "a", 0, 1)
    put(cache, "b", 0, SEGMENT_BLOCKS)
    assert cached(cache, "a", 0, SEGMENT) and cached(cache, "b", 0, SEGMENT)
    assert not cached(cache, "a", SEGMENT, 1)
    cache.resize(int(1.5 * SEGMENT))
    assert not cached(cache, "a", 0, 1)


def test_the_folder_may_be_deleted_under_it(tmp_path):
    put(DiskCache(tmp_path / "cache", 4 * SEGMENT), "a", 0, 2)
    cache = DiskCache(tmp_path / "cache", 4 * SEGMENT)
    shutil.rmtree(tmp_path / "cache")
    assert not cached(cache, "a", 0, 1)
    put(cache, "b", 0, 2)
    assert cached(cache, "b", 0, 2 * BLOCK)


def test_a_scattered_recording_is_bounded_and_covers_every_read():
    recording, noise = Recording(), random.Random(0)
    pages = {noise.randrange(1 << 18) for _ in range(3 * MAX_RANGES)}
    for page in pages:
        recording.note(page * 4096, 4096)
    ranges = recording.ranges()
    assert len(ranges) <= MAX_RANGES
    assert pages <= {at // 4096 for start, size in ranges for at in range(start, start + size, 4096)}
