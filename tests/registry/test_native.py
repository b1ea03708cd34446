"""Images that are OverlayBD already, and publishing them."""

import io
import json

import pytest

from aenv_cli.errors import Conflict, InvalidInput, MissingDependency, RemoteError, Unsupported
from aenv_cli.overlaybd import Layer, export_layer
from aenv_cli.registry import publish
from aenv_cli.registry.access import Access
from aenv_cli.registry.manifest import ImageConfig
from aenv_cli.registry.native import ANNOTATION
from tests.registry.hosts import DISK_SIZE, SUPERBLOCK, fails, manifest_of, noise
from tests.support.oci import digest_of, push_to, skopeo, tar_of, write_layout
from tests.support.servers import free_port

BIG = noise(2**21)


def foreign(host, data, offset=0):
    """Return a compressed layer with no UUID, as some converters write them."""
    file = io.BytesIO()
    with Layer.open(host.layers.path(host.new_layer(data, offset))) as layer:
        layer.uuid = ""
        export_layer(layer, file, algorithm="lz4", block_size=4096)
    return file.getvalue()


def layout_of(folder, blobs, **more):
    notes = [{f"{ANNOTATION}blob-digest": digest_of(blob), **more} for blob in blobs]
    return write_layout(folder, blobs, compression="", annotations=notes)


def published(reference):
    return json.loads(skopeo("inspect", "--raw", "--tls-verify=false", f"docker://{reference}"))


def test_a_disk_goes_through_a_registry(host, other, registry, front, tmp_path, name):
    image = host.pull_image(write_layout(tmp_path / "plain", [tar_of({"big": BIG}), tar_of({"a": b"hi"})]))
    config = ImageConfig(env={"A": "1"}, user="me", cmd=("x",), volumes=("/v",), healthcheck=("CMD", "true"))
    result = host.push_image(manifest_of(*image.disk.layers, config=config), f"{registry.host}/{name}:1")

    blobs = published(f"{registry.host}/{name}:1")["layers"]
    assert (result.layers_uploaded, result.bytes_uploaded) == (3, sum(blob["size"] for blob in blobs))
    parent = ""
    for blob in blobs:
        notes = {key.removeprefix(ANNOTATION): value for key, value in blob["annotations"].items()}
        assert [notes["version"], notes["blob-digest"], notes["blob-size"]] == [
            "0.1.0",
            blob["digest"],
            str(blob["size"]),
        ]
        with Layer.open(registry.blob_path(blob["digest"])) as layer:
            assert layer.uuid and layer.parent_uuid == parent
            parent = layer.uuid

    pulled = other.pull_image(f"{front.host}/{name}:1")
    assert (pulled.config, pulled.disk.size, other.local()) == (config, DISK_SIZE, set())
    ranges = [seen.headers["Range"][6:].split("-") for seen in front.requests("GET", "/blobs/")]
    assert sum(int(end) - int(start) for start, end in ranges) < len(BIG) / 10
    # The configuration, each layer's end, and at most the superblocks of two.
    assert len(ranges) <= 1 + len(blobs) + 2
    assert other.cat(pulled.disk, "/big", "/a") == BIG + b"hi"

    skopeo(
        "copy",
        "--src-tls-verify=false",
        "--preserve-digests",
        f"docker://{registry.host}/{name}:1",
        f"oci:{tmp_path}/copy",
    )
    grown = other.pull_image(f"oci:{tmp_path}/copy", eager=True, disk_size=2 * DISK_SIZE).disk
    assert (grown.size, other.cat(grown, "/a")) == (2 * DISK_SIZE, b"hi")


def test_a_second_push_sends_and_compresses_only_what_is_new(host, other, registry, name):
    host.push_image(manifest_of(host.new_layer(SUPERBLOCK + BIG)), f"{registry.host}/{name}:1")
    below, steps = other.pull_image(f"{registry.host}/{name}:1").disk.layers, []
    manifest = manifest_of(*below, other.new_layer(noise(4096), 4096))

    result = other.push_image(manifest, f"{registry.host}/{name}:2", progress=steps.append)
    assert (result.layers_uploaded, result.layers_skipped) == (1, 1)
    assert len({step.subject for step in steps if step.action in ("compressing", "downloading")}) == 1

    assert other.push_image(manifest, f"{registry.host}/{name}-too:1").layers_uploaded == 2
    disk = host.pull_image(f"{registry.host}/{name}-too:1").disk
    assert host.read(disk, 8192, 4096) == noise(4096) + BIG[4096:8192]


def test_the_top_of_a_long_chain_is_merged(host, other, registry, name, monkeypatch):
    monkeypatch.setattr(publish, "MAX_PUBLISHED_LAYERS", 3)
    manifest = manifest_of(
        host.new_layer(SUPERBLOCK), *(host.new_layer(noise(8192, n), 4096 * n) for n in range(1, 6))
    )
    host.push_image(manifest, f"{registry.host}/{name}")
    disk = other.pull_image(f"{registry.host}/{name}").disk
    assert (len(disk.layers), other.read(disk, 40960)) == (3, host.read(manifest.disk, 40960))
    assert [bool(host.layers.copies(layer)) for layer in manifest.layers] == [True] * 2 + [False] * 4
    assert host.leftovers() == []


@pytest.mark.parametrize("eager", [False, True])
def test_foreign_layers_wrapped_or_not(host, other, registry, tmp_path, name, eager):
    blobs = [tar_of({"overlaybd.commit": foreign(host, SUPERBLOCK)}), foreign(host, BIG, 4096)]
    disk = other.pull_image(push_to(registry, layout_of(tmp_path / "layout", blobs), name), eager=eager).disk
    assert len(set(disk.layers)) == 2
    assert other.local() == (set(disk.layers) if eager else set())
    assert other.read(disk, 4096 + len(BIG)) == SUPERBLOCK + BIG


def test_what_cannot_be_read_safely_by_range_is_downloaded(host, other, registry, front, tmp_path, name):
    unchecked = host.layers.path(host.new_layer(SUPERBLOCK)).read_bytes()
    push_to(registry, layout_of(tmp_path / "layout", [unchecked, foreign(host, BIG, 4096)]), name)
    lazy = other.pull_image(f"{registry.host}/{name}").disk
    assert other.local() == {lazy.layers[0]}

    front.fault = lambda exchange: exchange.forward(without="Range")
    disk = other.pull_image(f"{front.host}/{name}").disk
    assert set(disk.layers).isdisjoint(lazy.layers), "two registries share a layer that neither has proved"
    assert set(disk.layers) <= other.local()
    assert other.read(disk, len(BIG), 4096) == BIG


def test_an_old_image_needs_the_base_layer(host, other, registry, tmp_path, name):
    superblock = bytearray(SUPERBLOCK)
    superblock[1128:1144] = bytes.fromhex("3d8b79fe5d5f40cea25b45f392bdf32b")
    base = foreign(host, bytes(superblock).ljust(2**27, b"\0") + superblock[1024:2048])
    upper = foreign(host, superblock + BIG)
    old = push_to(registry, layout_of(tmp_path / "old", [upper]), f"{name}:old")
    with fails(MissingDependency, "base layer"):
        other.pull_image(old)

    (tmp_path / "ext4_64").write_bytes(base)
    env = {"AENV_OVERLAYBD_BASE": str(tmp_path / "ext4_64")}
    with fails(MissingDependency, "base layer"):
        other.pull_image(old, Access(env=env))
    disk = other.pull_image(old, Access(env=env, local_paths=True)).disk
    assert (other.read(disk, 4096, 4096), other.read(disk, 2, 2**27 + 56)) == (BIG[:4096], b"\x53\xef")
    assert other.layers.path(disk.layers[0]).stat().st_blocks * 512 < 2**23, "its zeros are written out"

    whole = push_to(registry, layout_of(tmp_path / "whole", [base, upper]), f"{name}:whole")
    assert len(other.pull_image(whole).disk.layers) == 2


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [("version", "0.1.0-turbo.ociv1", "TurboOCI"), ("blob-fs-type", "erofs", "ext4")],
)
def test_other_kinds_of_overlaybd_image(host, tmp_path, key, value, words):
    with fails(Unsupported, words):
        host.pull_image(layout_of(tmp_path / "layout", [b"x"], **{ANNOTATION + key: value}))


def test_a_push_that_cannot_work(host, registry, front, name):
    manifest = manifest_of(host.new_layer(SUPERBLOCK))
    with fails(InvalidInput, "cannot push"):
        host.push_image(manifest, f"{registry.host}/{name}@{digest_of(b'')}")
    with fails(Conflict, "lacks writes"):
        host.push_image(manifest.model_copy(update={"disk_synced": False}), f"{registry.host}/{name}")
    with fails(RemoteError, "cannot reach"):
        host.push_image(manifest, f"127.0.0.1:{free_port()}/{name}")
    front.fail(
        "PUT", "/manifests/", lambda x: x.answer(400, b'{"errors": [{"message": "tag is\\nimmutable"}]}')
    )
    with fails(RemoteError, "400 Bad Request.*immutable"):
        host.push_image(manifest, f"{front.host}/{name}")
    assert host.layers.copies(manifest.layers[0]) == ()


def test_a_failed_upload_starts_over(host, other, registry, front, name):
    front.fail("PUT", "/blobs/uploads/", lambda exchange: exchange.answer(502), times=2)
    host.push_image(manifest_of(host.new_layer(SUPERBLOCK + BIG)), f"{front.host}/{name}")
    assert other.read(other.pull_image(f"{registry.host}/{name}").disk, len(BIG), 4096) == BIG
