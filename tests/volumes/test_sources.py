"""Each way to make a block volume, and its way through a store and a registry."""

import hashlib
import random

import pytest

from aenv_cli.errors import AenvError, Conflict, InvalidInput, NotFound
from tests.support.guests import sh
from tests.support.node import SMALL, scratch_node
from tests.support.oci import tar_of, write_layout
from tests.support.servers import registry_server, s3_server
from tests.volumes.helpers import names, run, start

LARGE = random.Random(0).randbytes(24 << 20)


def test_a_folder_an_image_and_a_copy_of_a_volume_that_is_being_written(client, tmp_path):
    (folder := tmp_path / "files/sub dir").mkdir(parents=True)
    (folder / "grüß").write_text("folder\n")
    (folder / "grüß").chmod(0o640)
    (folder.parent / "link").symlink_to("sub dir/grüß")
    client.volumes.create("folder", size_mb=32, from_folder=folder.parent)
    layers = [tar_of({"a": b"image\n", "gone": b""}), tar_of({".wh.gone": b""})]
    image = client.volumes.create("image", mode="ro", image=write_layout(tmp_path / "image", layers))
    assert (image.mode, image.size_mb) == ("ro", 65536)

    with start(client, {"/v": "folder", "/image": image}) as writer:
        script = "cat /v/link /image/a; stat -Lc %a /v/link; ls /image; echo unflushed >/v/new"
        assert sh(writer, script).split() == ["folder", "image", "640", "a"]
        assert client.volumes.create("copy", from_volume="folder", size_mb=128).size_mb == 128
        sh(writer, "echo later >/v/new")
    *lines, megabytes = run(client, "copy", "cat /v/link /v/new; df -m /v | awk 'NR==2 {print $2}'").split()
    assert lines == ["folder", "unflushed"] and 100 < int(megabytes) <= 128
    assert run(client, "folder", "cat /v/new") == "later"


def test_what_cannot_be_made_leaves_nothing(client, tmp_path):
    work = client.volumes.create("work", size_mb=32)
    client.volumes.create("shared", kind="folder")
    for name, size in (("over", 17 << 20), ("nearly", 15 << 20)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "data").write_bytes(LARGE[:size])
    for name, options, error, message in [
        ("work", {}, Conflict, "exists"),
        ("a/b", {}, InvalidInput, "cannot be a volume's name"),
        ("new", {"size_mb": 1}, InvalidInput, "cannot have 1 MiB"),
        ("new", {"from_volume": "none"}, NotFound, "no volume 'none'"),
        ("new", {"from_volume": "shared"}, InvalidInput, "is a shared folder"),
        ("new", {"from_volume": "work", "size_mb": 16}, InvalidInput, "cannot be smaller"),
        ("new", {"from_volume": "work", "image": "tiny"}, InvalidInput, "one source"),
        ("new", {"image": f"file://{tmp_path}/none"}, NotFound, "none"),
        ("new", {"from_folder": tmp_path / "none"}, AenvError, "none"),
        ("new", {"from_folder": tmp_path / "over/data"}, InvalidInput, "folder"),
        ("new", {"from_folder": tmp_path / "over", "size_mb": 16}, InvalidInput, "do not fit"),
        ("new", {"from_folder": tmp_path / "nearly", "size_mb": 16}, AenvError, "not fit"),
    ]:
        with pytest.raises(error, match=message):
            client.volumes.create(name, **options)
    assert names(client) == ["shared", "work"]

    client.volumes.create(work.id, size_mb=16)
    client.volumes.remove("work")
    assert names(client) == [work.id, "shared"]


@pytest.fixture(scope="module")
def remotes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("remotes")
    with s3_server(folder / "s3") as s3, registry_server(folder / "registry") as registry:
        yield s3, registry


@pytest.fixture(scope="module")
def other(tmp_path_factory, remotes):
    with scratch_node(
        tmp_path_factory.mktemp("other") / "home", SMALL | remotes[0].env, template="tiny"
    ) as node:
        yield node


def stored(client, *rows: str) -> int:
    return sum(row["bytes"] for row in client.disk_usage() if row["what"] in rows)


@pytest.mark.long
@pytest.mark.parametrize(
    "place", ["s3://bucket/volumes/data", "{registry}/team/data:v1"], ids=["s3", "registry"]
)
def test_a_pushed_volume_is_read_on_demand_and_a_change_costs_its_size(node, other, remotes, tmp_path, place):
    s3, registry = remotes
    url, name = place.format(registry=registry.host), place[:2].strip("{")
    (tmp_path / "large").write_bytes(large := LARGE[::-1] if name == "s3" else LARGE)
    (tmp_path / "small").write_text("small\n")
    node.aenv("volume", "create", "data", "--from-folder", tmp_path, "--size", "1G")
    node.aenv("volume", "push", "data", url, env=s3.env)

    before = stored(other.client, "block volumes", "cache of remote layers")
    other.aenv("volume", "pull", url, name)
    assert other.client.volumes.get(name).size_mb == 1024
    with start(other.client, {"/v": name}) as sandbox:
        assert sh(sandbox, "cat /v/small; echo more >>/v/small") == "small"
        assert stored(other.client, "block volumes", "cache of remote layers") - before < len(large) / 2
        assert sh(sandbox, "md5sum </v/large").split()[0] == hashlib.md5(large).hexdigest()
        sizes = s3.sizes()
        other.aenv("volume", "push", name, f"{url}-changed")
    assert sum(s3.sizes().values()) - sum(sizes.values()) < len(large) / 4

    node.aenv("volume", "pull", f"{url}-changed", "back", "--eager", "--mode", "ro", env=s3.env)
    assert run(node.client, "back", "cat /v/small") == "small\nmore"
    assert other.client.fsck().problems == []


@pytest.mark.long
def test_a_pushed_snapshot_brings_its_volumes_and_its_processes(client, other, tmp_path):
    client.volumes.create("work", size_mb=16)
    client.volumes.create(
        "models", mode="ro", image=write_layout(tmp_path / "image", [tar_of({"m": b"m\n"})])
    )
    with start(client, {"/v": "work", "/models": "models"}) as sandbox:
        sh(sandbox, "echo disk >/v/a; echo memory >/dev/shm/a")
        client.push(sandbox.snapshot("saved"), url := f"file://{tmp_path}/store/saved")
    first, second = (other.client.start(url, timeout=0) for _ in range(2))
    for sandbox in (first, second):
        with sandbox:
            script = "cat /v/a /dev/shm/a /models/m; echo own >/v/a"
            assert sh(sandbox, script).split() == ["disk", "memory", "m"]
    assert first.info.volumes["/v"] != second.info.volumes["/v"]
    assert first.info.volumes["/models"] == second.info.volumes["/models"]
