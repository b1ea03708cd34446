"""The host's side alone, under requests that no honest kernel sends, and under a node's death."""

import errno
import os
import stat
import subprocess
import sys
import tempfile
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.folders import Share, fuse, handles, journal, syscalls
from aenv_cli.runtime.folders.fuse import Opcode
from aenv_cli.runtime.folders.server import FileServer
from tests.folders.guest import TOP, Guest, Node, body_of, names, setattr_in, transfer

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
# Stands for the absolute path of the folder above the shared one.
ABOVE = b"ABOVE"


@pytest.fixture
def shared(tmp_path):
    (tmp_path / "secret").write_text("secret")
    (folder := tmp_path / "shared").mkdir()
    (folder / "file").write_text("text")
    (folder / "dir").mkdir()
    return folder


@contextmanager
def guest_of(source, machine_folder, **options):
    with closing(FileServer([Share(str(source), "/mnt", **options)], machine_folder)) as server:
        yield Guest(server)


@pytest.fixture
def guest(shared):
    with guest_of(shared, shared.parent) as one:
        yield one


@contextmanager
def failing_with(*numbers):
    with pytest.raises(OSError) as caught:
        yield
    assert caught.value.errno in numbers


@pytest.mark.parametrize("path", [b"..", b"dir/../..", ABOVE, b"up", b"up/.", b"dir/../up/shared/.."])
def test_no_path_leads_out(shared, guest, path):
    (shared / "up").symlink_to("..")
    path = path.replace(ABOVE, bytes(shared.parent))
    with failing_with(errno.EXDEV, errno.ESTALE, errno.ENOTDIR):
        guest.call(Opcode.LOOKUP, Node(fuse.TOP, path), names(b"secret"))


@pytest.mark.parametrize("name", [b"..", b".", b"", b"../secret", ABOVE + b"/secret", b"dir/x"])
def test_no_name_leads_out(shared, guest, name):
    name = name.replace(ABOVE, bytes(shared.parent))
    for opcode, arguments in [
        (Opcode.LOOKUP, names(name)),
        (Opcode.UNLINK, names(name)),
        (Opcode.MKDIR, fuse.MKDIR_IN.pack(0o755) + names(name)),
        (Opcode.SYMLINK, names(name, b"target")),
        (Opcode.CREATE, fuse.CREATE_IN.pack(os.O_WRONLY, 0o644) + names(name)),
        (Opcode.RENAME, fuse.NODE.pack(fuse.TOP) + names(b"file", name)),
        (Opcode.RENAME, fuse.NODE.pack(fuse.TOP) + names(name, b"file")),
    ]:
        with failing_with(errno.EINVAL):
            guest.call(opcode, TOP, arguments)


def test_a_symlink_is_never_followed(shared, guest):
    secret = shared.parent / "secret"
    before = secret.stat()
    guest.call(Opcode.SYMLINK, TOP, names(b"link", bytes(secret)))
    link = guest.lookup("link")
    assert guest.call(Opcode.READLINK, link) == bytes(secret)
    with failing_with(errno.EACCES):
        guest.open(link)
    with failing_with(errno.EACCES):
        guest.call(Opcode.SETATTR, link, setattr_in(fuse.SET_SIZE))
    with failing_with(errno.ESTALE):
        guest.create("link")
    guest.call(Opcode.SETATTR, link, setattr_in(fuse.SET_MODE | fuse.SET_UID | fuse.SET_MTIME, uid=7))
    guest.call(Opcode.LINK, TOP, fuse.NODE.pack(link.id) + names(b"twin"), other=link)
    assert (shared / "twin").is_symlink() and secret.stat() == before


def test_swapping_a_directory_for_a_link_wins_no_race(shared, guest):
    (shared / "dir/secret").write_text("harmless")
    (shared / "link").symlink_to("..")
    done, seen = threading.Event(), set()

    def swap():
        while not done.is_set():
            here = syscalls.AT_FDCWD
            syscalls.renameat2(here, bytes(shared / "dir"), here, bytes(shared / "link"), 2)

    (swapper := threading.Thread(target=swap)).start()
    try:
        for handle in range(0, 8000, 4):
            with suppress(OSError):
                seen.add(guest.read(Node(fuse.TOP, b"dir/secret"), handle))
    finally:
        done.set()
        swapper.join()
    assert seen == {b"harmless"}


def test_a_link_in_the_place_of_the_folder_is_not_followed(shared):
    share = Share(str(shared / "dir"), "/mnt")
    with guest_of(share.source, shared.parent) as guest:
        (shared / "dir").rmdir()
        (shared / "dir").symlink_to("..")
        with failing_with(errno.ELOOP):
            guest.lookup("file")
    with pytest.raises(InvalidInput, match="a symlink has taken its place"):
        share.is_file()


def test_a_single_file_has_no_neighbours(shared):
    with guest_of(shared / "file", shared.parent) as guest:
        assert guest.read(TOP, guest.open(TOP)) == b"text"
        with failing_with(errno.ENOTDIR):
            guest.lookup("dir")
        with failing_with(errno.ESTALE):
            guest.open(Node(fuse.TOP, b"../secret"))


def test_no_device_is_made_and_no_fifo_is_opened(shared, guest):
    for kind in (stat.S_IFCHR, stat.S_IFBLK):
        with failing_with(errno.EPERM):
            guest.call(Opcode.MKNOD, TOP, fuse.MKNOD_IN.pack(kind | 0o666) + names(b"device"))
    with failing_with(errno.EINVAL):  # It would leave a whiteout.
        guest.call(Opcode.RENAME2, TOP, fuse.RENAME2_IN.pack(fuse.TOP, 4) + names(b"file", b"other"))
    guest.call(Opcode.MKNOD, TOP, fuse.MKNOD_IN.pack(stat.S_IFIFO | 0o666) + names(b"fifo"))
    with failing_with(errno.EACCES):
        guest.open(guest.lookup("fifo"))


@needs_root
def test_a_device_that_is_there_stays_closed(shared, guest):
    os.mknod(shared / "null", stat.S_IFCHR | 0o600, os.makedev(1, 3))
    device = guest.lookup("null")
    with failing_with(errno.EACCES):
        guest.open(device)
    with failing_with(errno.EPERM):
        guest.call(Opcode.SETATTR, device, setattr_in(fuse.SET_MODE, mode=0o666))


def test_no_file_becomes_or_stays_setuid(shared, guest):
    guest.create("new", 0o6755)
    guest.call(Opcode.SETATTR, guest.lookup("file"), setattr_in(fuse.SET_MODE, mode=0o6755))
    (shared / "old").touch()
    (shared / "old").chmod(0o6755)
    old = guest.lookup("old")
    with failing_with(errno.EPERM):
        guest.call(Opcode.LINK, TOP, fuse.NODE.pack(old.id) + names(b"kept"), other=old)
    guest.write(old, guest.open(old, os.O_WRONLY), b"#!/bin/sh")
    assert {stat.S_IMODE((shared / name).stat().st_mode) for name in ("new", "file", "old")} == {0o755}


@pytest.mark.parametrize("option", ["read_only", "sealed"])
def test_the_host_itself_keeps_a_folder_read_only(shared, option):
    with guest_of(shared, shared.parent, **{option: True}) as guest:
        file = guest.lookup("file")
        assert guest.read(file, os.O_RDWR) == b"text"  # Through a handle from before the seal.
        for attempt in (
            lambda: guest.open(file, os.O_RDWR),
            lambda: guest.write(file, os.O_RDWR, b"x"),
            lambda: guest.create("new"),
            lambda: guest.call(Opcode.UNLINK, TOP, names(b"file")),
            lambda: guest.call(Opcode.SETATTR, file, setattr_in(fuse.SET_SIZE)),
        ):
            with failing_with(errno.EROFS):
                attempt()


def test_a_volume_leaves_the_disks_reserve_alone(shared):
    with guest_of(shared, shared.parent, reserve=1 << 62) as guest:
        with failing_with(errno.ENOSPC):
            guest.write(guest.lookup("file"), os.O_WRONLY, b"more")
        guest.call(Opcode.UNLINK, TOP, names(b"file"))
    assert not (shared / "file").exists()


def test_a_handle_does_not_pass_to_a_file_that_has_replaced_its_own(shared, guest):
    file = guest.lookup("file")
    handle = guest.open(file, os.O_RDWR)
    (shared / "file").unlink()
    (shared / "file").write_text("other")
    assert guest.read(file, handle) == b"text"
    with guest_of(shared, shared.parent) as next_node, failing_with(errno.ESTALE):
        next_node.write(file, handle, b"lost")
    assert (shared / "file").read_text() == "other"


def test_open_files_are_bounded_and_closed(shared, monkeypatch):
    monkeypatch.setattr(handles, "MAX_OPEN_FILES", 5)
    before = len(os.listdir("/proc/self/fd"))
    with guest_of(shared, shared.parent) as guest:
        file = guest.lookup("file")
        first, *_ = [guest.open(file) for _ in range(20)]
        assert len(os.listdir("/proc/self/fd")) == before + 5 and guest.read(file, first) == b"text"
    assert len(os.listdir("/proc/self/fd")) == before


def tree(folder):
    return {str(one.relative_to(folder)): one.is_file() and one.read_text() for one in folder.rglob("*")}


class Killed(BaseException):
    pass


CHANGES = {
    "mkdir": (Opcode.MKDIR, fuse.MKDIR_IN.pack(0o755) + names(b"new")),
    "create": (Opcode.CREATE, fuse.CREATE_IN.pack(os.O_WRONLY | os.O_EXCL, 0o644) + names(b"new")),
    "symlink": (Opcode.SYMLINK, names(b"new", b"file")),
    "unlink": (Opcode.UNLINK, names(b"file")),
    "rmdir": (Opcode.RMDIR, names(b"dir")),
    "rename": (Opcode.RENAME, fuse.NODE.pack(fuse.TOP) + names(b"file", b"new")),
    "exchange": (Opcode.RENAME2, fuse.RENAME2_IN.pack(fuse.TOP, 2) + names(b"file", b"dir")),
    "append": (Opcode.WRITE, transfer(os.O_WRONLY, flags=fuse.O_APPEND) + b"text"),
    "mkdir of one that exists": (Opcode.MKDIR, fuse.MKDIR_IN.pack(0o755) + names(b"dir")),
    "unlink of none": (Opcode.UNLINK, names(b"none")),
}


@pytest.mark.parametrize("moment", ["before the note", "after the note", "after the change", "at the end"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_happens_once_wherever_the_node_dies(shared, tmp_path, monkeypatch, change, moment):
    opcode, arguments = CHANGES[change]
    subprocess.run(["cp", "-a", shared, twin := tmp_path / "twin"], check=True)
    (tmp_path / "other").mkdir()
    saves = iter(range(2))
    real_save = journal.Entry._save

    def save(entry):
        number = next(saves)
        if (number, moment) in ((0, "before the note"), (1, "after the change")):
            raise Killed
        real_save(entry)
        if moment == "after the note":
            raise Killed

    def request_of(guest):
        made = guest.request(opcode, guest.lookup("file") if opcode == Opcode.WRITE else TOP, arguments)
        return made._replace(serial=99)

    with guest_of(twin, tmp_path / "other") as undisturbed:
        expected = undisturbed.server.answer(3, request_of(undisturbed))
    with guest_of(shared, tmp_path) as guest, monkeypatch.context() as patch, suppress(Killed):
        patch.setattr(journal.Entry, "_save", save)
        guest.server.answer(3, sent := request_of(guest))
    with guest_of(shared, tmp_path) as guest:
        answer = guest.server.answer(3, sent)
    assert (answer[:4], len(answer), tree(shared)) == (expected[:4], len(expected), tree(twin))


def test_an_answer_that_was_lost_stands_whatever_others_have_done_since(shared):
    with guest_of(shared, shared.parent) as guest:
        body_of(guest.server.answer(0, sent := guest.request(Opcode.UNLINK, TOP, names(b"file"))))
    (shared / "file").write_text("another's")
    with guest_of(shared, shared.parent) as guest:
        body_of(guest.server.answer(0, sent))
    assert (shared / "file").read_text() == "another's"


def as_a_user():
    """Without root, a guest still sees the owners and modes that it has set, and its root may write."""
    if os.geteuid() == 0:
        os.setgid(65534)
        os.setuid(65534)
    with tempfile.TemporaryDirectory() as root, guest_of(Path(root).resolve(), Path(root)) as guest:
        file = guest.create("file", 0o444, uid=999)
        assert guest.owner_and_mode(file) == (999, 999, 0o444)
        guest.write(file, guest.open(file, os.O_WRONLY), b"by root")
        guest.call(Opcode.SETATTR, file, setattr_in(fuse.SET_UID | fuse.SET_MODE, uid=5, mode=0o4010))
        assert guest.owner_and_mode(file) == (5, 999, 0o010)
        on_host = Path(root, "file")
        assert (on_host.read_text(), on_host.stat().st_uid) == ("by root", os.geteuid())
        assert guest.owner_and_mode(TOP) == (os.geteuid(), os.getegid(), 0o700)


def test_a_node_without_root_keeps_the_guests_owners():
    call = f"from {__name__} import as_a_user; as_a_user()"
    subprocess.run([sys.executable, "-c", call], check=True, cwd=Path(__file__).parents[2])


@needs_root
def test_a_root_node_gives_files_to_their_makers(shared, guest):
    os.chown(shared, 0, 50)
    shared.chmod(0o2777)
    guest.create("new", 0o640, uid=1234)
    made = (shared / "new").stat()
    assert (made.st_uid, made.st_gid, stat.S_IMODE(made.st_mode)) == (1234, 50, 0o640)


def test_what_cannot_be_shared_is_named(shared):
    os.mkfifo(shared / "fifo")
    share = Share(str(shared / "fifo"), "/mnt")
    with pytest.raises(InvalidInput, match="neither a folder nor a regular file"):
        share.is_file()
    with pytest.raises(InvalidInput, match=r"cannot share .*/none at /mnt: no such file"):
        replace(share, source=str(shared / "none")).is_file()
