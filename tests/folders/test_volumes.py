"""Folder volumes through E2B's real SDK, and what the node's upkeep makes of them."""

import asyncio
import io
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import AsyncSandbox, AsyncVolume, NotFoundException, Sandbox, Volume, VolumeException

from aenv_cli.client import Client
from aenv_cli.errors import Forbidden, NotFound
from tests.support.sdks import eventually


@pytest.fixture
def volume(server, request):
    made = Volume.create(request.node.originalname)
    yield made
    server.remove_sandboxes()
    Volume.destroy(made.volume_id)


@pytest.fixture
def on_host(server, volume):
    return server.node.home.folders / volume.volume_id


def test_the_sdks_calls(volume):
    assert volume.volume_id in [one.volume_id for one in Volume.list()]
    made = volume.make_dir("/a/b", force=True, uid=5, gid=6, mode=0o750)
    assert (made.name, made.path, made.type.value) == ("b", "/a/b", "directory")
    assert (made.uid, made.gid, made.mode) == (5, 6, 0o750)
    assert volume.make_dir("/a/b", force=True).mode == 0o750

    blob = os.urandom(3 << 20)
    assert volume.write_file("/a/b/blob", io.BytesIO(blob)).size == len(blob)
    assert volume.read_file("/a/b/blob", format="bytes") == blob
    assert b"".join(Volume.connect(volume.volume_id).read_file("a/b/blob", format="stream")) == blob
    volume.write_file("/é & ?.txt", "")
    volume.write_file("/é & ?.txt", "text", force=True, mode=0o600)
    volume.write_file("/new/parents/file", "x", force=True)
    assert volume.read_file("/é & ?.txt") == "text"
    changed = volume.update_metadata("/é & ?.txt", uid=1001)
    assert (changed.uid, changed.gid, changed.mode) == (1001, 1000, 0o600)
    assert changed.mtime == volume.get_info("/é & ?.txt").mtime

    assert [one.name for one in volume.list("/")] == ["a", "new", "é & ?.txt"]
    assert [one.path for one in volume.list("/a", depth=2)] == ["/a/b", "/a/b/blob"]
    volume.remove("/a")
    assert not volume.exists("/a/b") and volume.exists("/")

    for call in (volume.read_file, volume.list, volume.remove, volume.update_metadata, volume.make_dir):
        with pytest.raises(NotFoundException):
            call("/a/b")
    for call, words in [
        (lambda: volume.write_file("/é & ?.txt", "other"), "file exists"),
        (lambda: volume.write_file("/new", "other", force=True), "is a directory"),
        (lambda: volume.make_dir("/new"), "file exists"),
        (lambda: volume.remove("/"), "top of a volume"),
        (lambda: volume.list("/", depth=11), "depth"),
        (lambda: volume.make_dir("/x", uid=-1), "uid"),
    ]:
        with pytest.raises(VolumeException, match=words):
            call()
    with pytest.raises(VolumeException, match="exists"):
        Volume.create(volume.name)


def test_the_async_sdks_calls(server):
    asyncio.run(call_asynchronously())


async def call_asynchronously():
    volume = await AsyncVolume.create("async")
    assert volume.volume_id in [one.volume_id for one in await AsyncVolume.list()]
    await volume.make_dir("/a")
    await volume.write_file("/a/file", "text")
    same = await AsyncVolume.connect(volume.volume_id)
    assert b"".join([piece async for piece in await same.read_file("/a/file", format="stream")]) == b"text"
    assert (await volume.update_metadata("/a/file", mode=0o604)).mode == 0o604
    assert [one.size for one in await volume.list("/a")] == [(await volume.get_info("/a/file")).size]

    sandbox = await AsyncSandbox.create("tiny", volume_mounts={"/v": volume})
    assert await sandbox.files.read("/v/a/file", user="root") == "text"
    assert (await sandbox.get_info()).volume_mounts == [{"name": "async", "path": "/v"}]
    with pytest.raises(VolumeException, match="in use"):
        await AsyncVolume.destroy(volume.volume_id)
    await sandbox.kill()
    await volume.remove("/a")
    assert not await volume.exists("/a")
    assert [await AsyncVolume.destroy(volume.volume_id) for _ in range(2)] == [True, False]


def test_sandboxes_share_a_volume_with_its_api(volume):
    volume.write_file("/in", "from outside")
    one, other = (Sandbox.create("tiny", volume_mounts={"/mnt/v": volume}) for _ in range(2))
    assert one.files.read("/mnt/v/in", user="root") == "from outside"
    one.files.write("/mnt/v/sub/out", "from inside", user="root")
    assert volume.read_file("/sub/out") == other.files.read("/mnt/v/sub/out", user="root") == "from inside"
    volume.remove("/sub")
    assert not other.files.exists("/mnt/v/sub", user="root")


def test_an_empty_volume_gets_the_images_files_once(server, volume, on_host):
    client, name = server.node.client, volume.name
    client.start("tiny", volumes=[f"{name}:/usr:nocopy", f"{name}:/absent"])
    assert not os.listdir(on_host)
    reader = client.start("tiny", volumes=[f"{name}:/usr:ro"])
    assert reader.exec(["/usr/bin/env", "echo", "ran"]).stdout == b"ran\n"
    assert os.readlink(on_host / "bin/env") == "/bin/busybox" and volume.get_info("/bin").mode == 0o755

    volume.write_file("/own", "")
    client.start("tiny", volumes=[f"{name}:/var"])
    assert sorted(os.listdir(on_host)) == ["bin", "own"]

    volume.make_dir("/part")
    with ThreadPoolExecutor() as pool:
        both = pool.map(lambda _: client.start("tiny", volumes=[f"{name}:/etc:subpath=part"]), range(2))
        assert all(one.exec("cat /etc/passwd").text.startswith("root:x:0") for one in both)
    assert volume.get_info("/part/group").mode == 0o644 and not list(on_host.parent.glob(".*"))


@pytest.mark.long
def test_folders_and_block_volumes_nest_and_survive_a_boot(server, volume, on_host, tmp_path):
    client = server.node.client
    for name in ("inner", "outer"):
        client.volumes.create(name)
    with client.start("tiny", volumes=["/a=inner", "/b=outer"]) as first:
        first.exec("echo block >/a/own", check=True)
    mounts = [f"{volume.name}:/usr", "/usr/data=inner", "/b=outer", f"{tmp_path}:/b/host"]
    sandbox = client.start("tiny", volumes=mounts)
    assert sandbox.exec("cat /usr/data/own; touch /b/host/one").text == "block\n"
    assert (on_host / "bin/env").is_symlink() and not os.listdir(on_host / "data")
    sandbox.pause()
    assert sandbox.grade("cat /usr/data/own; ls /b/host", cold=True).text == "block\none\n"


def test_a_project_sees_and_mounts_only_its_own(server, volume, tmp_path):
    key = server.node.client.keys.create("folders", project="other").key
    own = Volume.create(volume.name, api_key=key)
    own.write_file("/whose", "theirs")
    assert [one.volume_id for one in Volume.list(api_key=key)] == [own.volume_id]
    assert not volume.exists("/whose") and not Volume.destroy(volume.volume_id, api_key=key)
    with pytest.raises(NotFoundException):
        Volume.connect(volume.volume_id, api_key=key)
    with Client(server.url, api_key=key) as theirs:
        with pytest.raises(NotFound):
            theirs.start("tiny", volumes={"/v": volume.volume_id})
        with pytest.raises(Forbidden):
            theirs.start("tiny", volumes=[f"{tmp_path}:/v"])
        with theirs.start("tiny", volumes={"/v": volume.name}) as sandbox:
            assert sandbox.files.read("/v/whose") == b"theirs"
    assert Volume.destroy(own.volume_id, api_key=key)


def test_what_a_guest_has_planted_leads_no_caller_out(volume, on_host, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (on_host / "absolute").symlink_to(tmp_path)
    (on_host / "relative").symlink_to(os.path.relpath(tmp_path, on_host))
    (on_host / "inside").symlink_to("/file")
    os.mkfifo(on_host / "fifo")
    (on_host / os.fsdecode(b"\xff")).touch()
    volume.write_file("/file", "own", mode=0o4755)

    for folder in ("absolute", "relative", os.path.relpath(tmp_path, on_host)):
        for call in (volume.read_file, volume.remove, volume.get_info, volume.update_metadata):
            with pytest.raises(NotFoundException):
                call(f"{folder}/secret")
        with pytest.raises(NotFoundException):
            volume.write_file(f"{folder}/planted", "x")
    with pytest.raises(VolumeException, match="permission denied"):
        volume.read_file("/fifo")
    assert volume.read_file("/inside") == "own" and volume.get_info("/inside").target == "/file"
    assert volume.get_info("/file").mode == 0o755 and len(volume.list("/", depth=5)) == 6
    volume.remove("/absolute")
    assert os.listdir(tmp_path) == ["secret"]


def test_only_its_own_token_opens_a_volume(server, volume):
    other = Volume.create("other")
    url = f"/volumecontent/{volume.volume_id}/dir?path=/"

    def status(token):
        return server.anyone.get(url, headers={"Authorization": f"Bearer {token}".strip()}).status_code

    assert [status(one) for one in (volume.token, other.token, server.served.api_key, "")] == [
        200,
        *[401] * 3,
    ]
    Volume.destroy(other.volume_id)


def test_an_upload_that_breaks_off_changes_nothing(server, volume, on_host):
    def pieces():
        yield b"half"
        raise ConnectionError

    volume.write_file("/file", "whole")
    url = f"/volumecontent/{volume.volume_id}/file?path=/file&force=true"
    with pytest.raises(ConnectionError):
        server.anyone.put(url, content=pieces(), headers={"Authorization": f"Bearer {volume.token}"})
    assert volume.read_file("/file") == "whole"
    eventually(lambda: not list(on_host.parent.glob(".*")))


def test_df_gc_and_fsck_know_folder_volumes(server, volume, on_host):
    client = server.node.client
    volume.write_file("/file", os.urandom(1 << 20))
    (orphan := on_host.with_name("0" * 20)).mkdir()
    (orphan / "left").write_bytes(os.urandom(1 << 20))
    (row,) = (one for one in client.disk_usage() if one["what"] == "folder volumes")
    assert row["count"] == 1 and row["bytes"] >= 2 << 20
    assert client.collect() >= 1 << 20 and not orphan.exists() and volume.exists("/file")

    on_host.rename(away := on_host.parent.with_name("away"))
    (problem,) = json.loads(server.node.aenv("fsck", check=False).stdout)["problems"]
    assert (problem["outcome"], problem["subject"]) == ("lost", f"volume {volume.name}")
    with pytest.raises(VolumeException, match="are gone"):
        volume.list("/")
    shutil.move(away, on_host)
    Volume.destroy(volume.volume_id)
    eventually(lambda: not os.listdir(on_host.parent))
