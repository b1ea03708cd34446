"""Files, watches and signed URLs, through the newest Python SDK."""

import io
import random

import pytest
from e2b import FileNotFoundException, FilesystemEventType, FileType, InvalidArgumentException

CONTENT = random.Random(0).randbytes(700_000) + b"\r\n--boundary\r\n" + bytes(2_000_000)


def test_every_way_to_upload_gives_the_same_bytes(sandbox):
    sandbox.files.write("form", CONTENT)
    sandbox.files.write("raw", io.BytesIO(CONTENT))
    sandbox.files.write("zipped", CONTENT, gzip=True)
    sandbox.files.write_files([{"path": "deep/er/one", "data": CONTENT}, {"path": "/tmp/empty", "data": ""}])
    for name in ("form", "raw", "zipped", "~/deep/er/one"):
        assert sandbox.files.read(name, format="bytes") == CONTENT
    assert b"".join(sandbox.files.read("raw", format="stream")) == CONTENT
    assert sandbox.files.read("/tmp/empty") == ""
    assert sandbox.commands.run("stat -c '%U %a' deep deep/er/one").stdout == "user 755\nuser 644\n"


def test_names_stay_as_they_are(sandbox):
    names = ["a b+c&d=e#f?.txt", "grüße 世界", 'say "hi"; $(x)', "100%20", "back\\slash"]
    sandbox.files.write_files([{"path": f"many/{name}", "data": name} for name in names])
    for name in names:
        sandbox.files.write(f"single/{name}", name)
        assert sandbox.files.read(f"many/{name}") == sandbox.files.read(f"single/{name}") == name
    sandbox.commands.run("touch many/$'\\xff'")
    assert {entry.name for entry in sandbox.files.list("many")} == {*names, "\ufffd"}


def test_entries(sandbox):
    assert sandbox.files.make_dir("a/b")
    assert not sandbox.files.make_dir("a/b")
    sandbox.files.write("a/b/c", "four", user="user", metadata={"Kind": "note"})
    sandbox.commands.run("ln -s b a/link; ln -s nowhere a/dangling")
    moved = sandbox.files.rename("a/b/c", "a/d/e")
    assert (moved.path, moved.size, moved.owner, moved.metadata) == (
        "/home/user/a/d/e",
        4,
        "user",
        {"kind": "note"},
    )
    listed = {entry.name: entry for entry in sandbox.files.list("a", depth=2)}
    assert list(listed) == ["b", "d", "e", "dangling", "link"]
    assert (listed["b"].type, listed["link"].symlink_target) == (FileType.DIR, "/home/user/a/b")
    sandbox.files.write("a/d/e", "again")
    assert not sandbox.files.get_info("a/d/e").metadata
    assert not sandbox.files.exists("a/d/e/below")
    for wrong in (
        lambda: sandbox.files.read("a"),
        lambda: sandbox.files.remove(""),
        lambda: sandbox.files.list("a/d/e"),
    ):
        with pytest.raises(InvalidArgumentException):
            wrong()
    sandbox.files.remove("a")
    sandbox.files.remove("a")
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("a/d/e")


def test_files_that_misstate_their_size_are_read_to_their_end(sandbox):
    assert sandbox.files.read("/proc/sys/kernel/ostype") == "Linux\n"
    assert sandbox.files.read("/sys/class/net/lo/mtu") == "65536\n"


def test_a_watcher_lasts_through_a_pause(sandbox):
    watcher = sandbox.files.watch_dir(".", recursive=True)
    sandbox.files.write("before", "x")
    kinds = [event.type for event in watcher.get_new_events()]
    assert kinds == [FilesystemEventType.CREATE, FilesystemEventType.CHMOD, FilesystemEventType.WRITE]
    sandbox.files.remove("before")
    sandbox.pause()
    sandbox.connect()
    sandbox.files.make_dir("after")
    seen = [(event.type, event.name) for event in watcher.get_new_events()]
    assert seen[:2] == [(FilesystemEventType.REMOVE, "before"), (FilesystemEventType.CREATE, "after")]
    watcher.stop()


def test_signed_urls(sandbox, server):
    sent = server.anyone.post(
        sandbox.upload_url("a b.txt", use_signature_expiration=600), files={"file": b"0123456789"}
    )
    assert sent.json() == [{"name": "a b.txt", "type": "file", "path": "/home/user/a b.txt"}]
    url = sandbox.download_url("a b.txt", "user")
    assert server.anyone.get(url).content == b"0123456789"
    ranges = [
        server.anyone.get(url, headers={"Range": f"bytes={one}"}) for one in ("2-4", "-3", "8-99", "10-")
    ]
    assert [one.status_code for one in ranges] == [206, 206, 206, 416]
    assert [one.text for one in ranges[:3]] == ["234", "789", "89"]
    late = server.anyone.get(sandbox.download_url("a b.txt", use_signature_expiration=-5))
    assert late.json() == {"code": 401, "message": "signature is already expired"}
