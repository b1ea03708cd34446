"""Input past each limit, sent to a real node whose memory is capped, is refused with the limit named."""

import json
import os
import re
import resource
import tarfile
from functools import partial

import pytest
import zstandard

from aenv_cli.client.models import Port
from aenv_cli.errors import AenvError
from tests.convert.tars import file, hardlink, member, symlink, tar_of
from tests.support.oci import LAYER, MANIFEST, Layout, digest_of, write_layout

SPARE_BYTES = 512 << 20
GIB = 1 << 30
SMALL = tar_of([file("a", b"x")])


@pytest.fixture(scope="module")
def capped(shared_rig):
    """The node may grow by so much and no more. What it starts from now on has the same cap."""
    shared_rig.start().remove()
    (node,) = shared_rig.processes("node")
    node.rlimit(resource.RLIMIT_DATA, (node.memory_info().data + SPARE_BYTES, resource.RLIM_INFINITY))
    yield shared_rig
    assert shared_rig.processes("node") == [node]
    shared_rig.clear()
    shared_rig.assert_sound()


def header(name, kind, size):
    return member(name, kind, size=size)[0].tobuf(tarfile.GNU_FORMAT)


def pull_layer(make, client, folder):
    client.pull(write_layout(folder, [make()]))


def pull_bomb(start, client, folder):
    """A few megabytes that expand to `start` and 100 GiB of zeros."""
    layout = Layout(folder)
    blob = zstandard.compress(start) + zstandard.compress(bytes(64 << 20)) * 1600
    rootfs = {"type": "layers", "diff_ids": [digest_of(blob)]}
    config = {"architecture": "amd64", "os": "linux", "rootfs": rootfs}
    manifest = {
        "schemaVersion": 2,
        "config": layout.add_blob("application/vnd.oci.image.config.v1+json", config),
        "layers": [layout.add_blob(f"{LAYER}+zstd", blob)],
    }
    client.pull(layout.tag(layout.add_blob(MANIFEST, manifest)))


def pull_huge_manifest(client, folder):
    layout = Layout(folder)
    image = layout.add_image([SMALL])
    os.truncate(layout.blob_path(image["digest"]), 8 * GIB)
    client.pull(layout.tag(image | {"size": 8 * GIB}))


def pull_huge_index(client, folder):
    source = write_layout(folder, [SMALL])
    os.truncate(folder / "index.json", 8 * GIB)
    client.pull(source)


def pull_nested_indexes(client, folder):
    layout = Layout(folder)
    inner = layout.add_image([SMALL])
    for _ in range(50):
        inner = layout.add_index([inner])
    client.pull(layout.tag(inner))


def pull_crowded_archive(client, folder):
    (folder / "image.tar").write_bytes(b"".join(header(f"f{n}", tarfile.REGTYPE, 0) for n in range(100_001)))
    client.pull(f"oci-archive:{folder}/image.tar")


def pull_stored(damage, client, folder):
    client.push("tiny", f"file://{folder}/s", prefetch=False)
    damage(folder / "snapshots/s.json")
    client.pull(f"file://{folder}/s", name="damaged")


def add_layers(path):
    stored = json.loads(path.read_text())
    blob = next(iter(stored["blobs"].values()))
    stored["blobs"] |= {f"00000000-0000-0000-0000-{n:012}": blob for n in range(10_001)}
    path.write_text(json.dumps(stored))


def build(text, client, folder):
    (folder / "Dockerfile").write_text(text)
    client.builds.wait(client.builds.start(folder, "built"))


def run(argv, client, folder):
    with client.start("tiny") as sandbox:
        sandbox.exec(argv, check=True)


def start(client, folder, **options):
    client.start("tiny", **options)


PAST_A_LIMIT = {
    "a file that expands hugely": (
        partial(pull_bomb, header("f", tarfile.REGTYPE, 100 * GIB)),
        "does not fit",
    ),
    "a header that does": (partial(pull_bomb, header("x", tarfile.XHDTYPE, 100 * GIB)), "1 MiB"),
    "a name that does": (partial(pull_bomb, header("x", tarfile.GNUTYPE_LONGNAME, 100 * GIB)), "1 MiB"),
    "padding that does": (partial(pull_bomb, SMALL), "16 MiB"),
    "path": (partial(pull_layer, lambda: tar_of([file("d/" * 400_000 + "f")])), "4,095 bytes"),
    "symlinks": (partial(pull_layer, lambda: tar_of([symlink("s", "s"), file("s/f")])), "40 symlinks"),
    "hard links": (
        partial(pull_layer, lambda: tar_of([file("f"), *(hardlink(f"h{n}", "f") for n in range(65_000))])),
        "65,000",
    ),
    "layers of an image": (lambda client, folder: client.pull(write_layout(folder, [SMALL] * 501)), "500"),
    "manifest": (pull_huge_manifest, "16 MiB|16777216"),
    "index": (pull_huge_index, "16 MiB|16777216"),
    "nested indexes": (pull_nested_indexes, r"\b4\b"),
    "files in an archive": (pull_crowded_archive, "100,?000"),
    "reference": (lambda client, folder: client.pull("r" * 100_000), "255"),
    "stored manifest": (partial(pull_stored, lambda path: os.truncate(path, 8 * GIB)), "16 MiB|16777216"),
    "layers of a snapshot": (partial(pull_stored, add_layers), "10,?000"),
    "name in a store": (lambda client, folder: client.push("tiny", f"file://{folder}/{'n' * 129}"), "128"),
    "Dockerfile": (partial(build, "FROM tiny\n" + "#" * (2 << 20)), "1 MiB|1024 KiB"),
    "instructions": (partial(build, "FROM tiny\n" + "ENV a=b\n" * 1001), "1,?000"),
    "request": (partial(start, labels={"text": "x" * (64 << 20)}), "1 MiB|1024 KiB"),
    "egress rules": (partial(start, deny=[f"10.0.{n >> 8}.{n & 255}" for n in range(4097)]), "4,?096"),
    "published ports": (partial(start, ports=[Port(1000 + n) for n in range(65)]), "64"),
    "argument": (partial(run, ["true", "x" * (200 << 10)]), "128 KiB"),
}


SLOW_TO_MAKE = ("hard links", "files in an archive")


@pytest.mark.parametrize(
    ("send", "limit"),
    [
        pytest.param(*case, id=name, marks=[pytest.mark.long] * (name in SLOW_TO_MAKE))
        for name, case in PAST_A_LIMIT.items()
    ],
)
def test_input_past_a_limit_is_refused_by_name(capped, tmp_path, send, limit):
    with pytest.raises(AenvError) as caught:
        send(capped.client, tmp_path)
    said = f"{caught.value.message} {caught.value.hint}".replace(str(tmp_path), "")
    assert re.search(limit, said), said[:1000]
    assert len(said) < 1000
    assert "Traceback" not in capped.node.log()
