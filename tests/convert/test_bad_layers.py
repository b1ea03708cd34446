"""A bad layer gives one clear error, and an odd one converts as Docker would run it."""

import random
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv_cli.errors import AenvError, CorruptData, LimitExceeded, NoSpace, Unsupported
from aenv_cli.registry.convert import tar as tar_module
from tests.convert.tars import file, folder, hardlink, member, opaque, symlink, tar_of

GOOD = tar_of([file("a", b"x" * 2000), file("b", b"y")])
SMALL_DISK = 16 << 20


def header(name, kind=tarfile.REGTYPE, size=0):
    return member(name, kind, size=size)[0].tobuf(tarfile.GNU_FORMAT)


def extended(records):
    return header("pax", tarfile.XHDTYPE, len(records)) + records + bytes(-len(records) % 512)


def sparse(size, regions, data):
    return tar_of([file("f", data, pax={"GNU.sparse.size": str(size), "GNU.sparse.map": regions})])


BAD = {
    "not-a-tar": (b"hello\n" * 200, CorruptData, "no tar archive"),
    "cut-in-data": (GOOD[:1500], CorruptData, "'a': the archive is cut short at byte 1,500"),
    "cut-in-header": (GOOD[:2700], CorruptData, "cut short"),
    "second-header-corrupt": (GOOD[:2560] + b"?" + GOOD[2561:], CorruptData, "byte 2,560 is corrupt"),
    "blank-header": (GOOD[:2560] + bytes(512) + GOOD[2560:], CorruptData, "blank"),
    "negative-size": (header("f", size=-1), CorruptData, "malformed"),
    "pax-length-zero": (extended(b"0 a=b\n") + GOOD, CorruptData, "malformed"),
    "pax-length-too-long": (extended(b"99 a=b\n") + GOOD, CorruptData, "malformed"),
    "pax-time": (tar_of([file("f", pax={"mtime": "noon"})]), CorruptData, "malformed"),
    "pax-alone": (extended(b"6 a=b\n"), CorruptData, "belongs to no entry"),
    "nul-in-name": (tar_of([file("f", pax={"path": "a\0b"})]), CorruptData, "NUL"),
    "unknown-type": (header("f", b"M"), Unsupported, "unknown tar type 'M'"),
    "root-is-a-file": (tar_of([file("..")]), CorruptData, "root must be a folder"),
    "parent-is-a-file": (tar_of([file("a"), file("a/b")]), CorruptData, "'a/b': .* not a folder"),
    "link-to-nothing": (tar_of([hardlink("h", "../../etc/passwd")]), CorruptData, "no file in the image"),
    "link-to-folder": (tar_of([folder("d"), hardlink("h", "d")]), CorruptData, "no file in the image"),
    "link-to-root": (tar_of([hardlink("h", "/")]), CorruptData, "no file in the image"),
    "empty-symlink": (tar_of([symlink("s", "")]), CorruptData, "without a target"),
    "owner": (tar_of([file("f", uid=1 << 32)]), CorruptData, "32 bits"),
    "device": (tar_of([member("d", tarfile.CHRTYPE, devmajor=5000)]), CorruptData, "5000:0"),
    "acl": (tar_of([file("f", xattrs={"system.posix_acl_access": b"text"})]), CorruptData, "ACL"),
    "sparse-overlap": (sparse(9, "0,2,1,2", b"abcd"), CorruptData, "out of order"),
    "sparse-past-the-end": (sparse(9, "8,2", b"ab"), CorruptData, "out of order"),
    "sparse-short": (sparse(9, "0,4", b"ab"), CorruptData, "does not match"),
    "sparse-odd": (sparse(9, "0,2,4", b"ab"), CorruptData, "malformed"),
    "sparse-huge": (sparse(1 << 50, "0,1", b"a"), LimitExceeded, "16 TiB"),
    "symlink-loop": (tar_of([symlink("s", "s"), file("s/f")]), LimitExceeded, "40 symlinks"),
    "symlink-detour": (tar_of([symlink("s", "x/../" * 500), file("s/s/f")]), LimitExceeded, "4,095 bytes"),
    "long-name": (tar_of([file("n" * 256)]), LimitExceeded, "255 bytes"),
    "long-parent": (tar_of([file("n" * 256 + "/f")]), LimitExceeded, "255 bytes"),
    "long-path": (tar_of([file("d/" * 2048 + "f")]), LimitExceeded, "4,095 bytes"),
    "long-symlink": (tar_of([symlink("s", "t" * 4096)]), LimitExceeded, "4,095 bytes"),
    "long-xattr-name": (tar_of([file("f", xattrs={"user." + "n" * 251: b"v"})]), LimitExceeded, "255 bytes"),
    "large-xattr": (tar_of([file("f", xattrs={"user.v": b"v" * 5000})]), LimitExceeded, "4 KiB"),
    "huge-pax": (header("pax", tarfile.XHDTYPE, 1 << 40), LimitExceeded, "1 MiB"),
    "endless-pax": (extended(b"") * 3000, LimitExceeded, "1 MiB"),
    "huge-file": (header("f", size=1 << 40), NoSpace, "'f': the image does not fit"),
    "too-many-files": (tar_of(file(f"f{n}") for n in range(2100)), NoSpace, "no room for more files"),
}


@pytest.mark.parametrize(("tar", "error", "message"), BAD.values(), ids=BAD)
def test_refused(shop, tar, error, message):
    with pytest.raises(error, match=message) as raised:
        shop.stack(tar, below=shop.empty(SMALL_DISK))
    assert "\n" not in raised.value.message
    assert len(raised.value.message) < 300


def test_disk_that_fills_with_metadata(shop):
    members = [file("big", b"x" * (8 << 20)), *(folder(f"d{n}") for n in range(1900))]
    with pytest.raises(NoSpace, match="does not fit") as raised:
        shop.stack(tar_of(members), below=shop.empty(SMALL_DISK))
    assert "--disk-size" in raised.value.hint


def test_room_that_a_layer_frees_is_used_again(shop):
    chance = random.Random(2)
    tars = [tar_of([file("big", chance.randbytes(9 << 20))]) for _ in range(3)]
    shop.assert_matches_umoci(shop.stack(*tars, below=shop.empty(SMALL_DISK)), tars)


def test_endless_padding(shop):
    with pytest.raises(LimitExceeded, match="after the archive's end"):
        shop.stack(GOOD + bytes(17 << 20))


def test_too_many_entries(shop, monkeypatch):
    monkeypatch.setattr(tar_module, "MAX_ENTRIES", 2)
    shop.stack(GOOD)
    with pytest.raises(LimitExceeded, match="2 entries"):
        shop.stack(tar_of([file("a"), file("b"), file("c")]))


ODD = {
    "no-bytes": (b"", []),
    "no-end-marker": (GOOD[:3584], ["/a", "/b"]),
    "no-last-padding": (GOOD[:3073], ["/a", "/b"]),
    "global-header": (tarfile.TarInfo.create_pax_global_header({"comment": "git"}) + GOOD, ["/a", "/b"]),
    "folder-with-a-size": (header("d", tarfile.DIRTYPE, 4096) + GOOD, ["/a", "/b", "/d"]),
    "link-to-itself": (tar_of([file("a", b"x"), hardlink("a", "a")]), ["/a"]),
    "aufs-metadata": (tar_of([folder(".wh..wh.plnk"), file(".wh..wh.plnk/1.2"), file(".wh..wh.aufs")]), []),
    "whiteout-of-dots": (tar_of([folder("d"), file("d/.wh.."), file("d/.wh..."), file("d/.wh.")]), ["/d"]),
    "whiteout-with-data": (tar_of([file(".wh.x", b"z" * 999), file("a")]), ["/a"]),
    "opaque-again-and-again": (tar_of([folder("d"), *[opaque("d")] * 3]), ["/d"]),
    "user-xattr-on-symlink": (tar_of([symlink("s", "t", xattrs={"user.a": b"1"})]), ["/s"]),
    "empty-xattr": (tar_of([file("f", xattrs={"user.a": b""})]), ["/f"]),
    "time-past-ext4": (tar_of([file("f", pax={"mtime": "9" * 18})]), ["/f"]),
}


@pytest.mark.parametrize(("tar", "paths"), ODD.values(), ids=ODD)
def test_tolerated(shop, tar, paths):
    disk = shop.stack(tar)
    shop.check(disk)
    assert sorted(shop.files(disk)) == ["/", *paths]


def test_largest_sparse_file(shop):
    size = (1 << 44) - 4096
    shop.check(shop.stack(sparse(size, f"{size - 1},1", b"!")))


MUTATED = tar_of(
    [
        folder("d", xattrs={"user.a": b"1"}),
        file("d/f", b"data", pax={"mtime": "1.5"}),
        symlink("s", "d"),
        hardlink("s/h", "d/f"),
        member("c", tarfile.CHRTYPE, devmajor=1),
        file("p", b"ab", pax={"GNU.sparse.size": "9000", "GNU.sparse.map": "1,1,8000,1"}),
    ]
)
_MEANINGFUL = [at for at, byte in enumerate(MUTATED) if byte]


@given(
    st.dictionaries(st.sampled_from(_MEANINGFUL), st.sampled_from(b"\0\xff\x80 -./0123579xLS"), max_size=4)
)
def test_mutated_archive_converts_cleanly_or_is_refused(shop, edits):
    tar = bytearray(MUTATED)
    for at, byte in edits.items():
        tar[at] = byte
    # With the checksums mended, the damage gets past the first check.
    for at in range(0, len(tar), 512):
        if MUTATED[at + 257 : at + 262] == b"ustar":
            tar[at + 148 : at + 156] = b"%06o\0 " % tarfile.calc_chksums(tar[at : at + 512])[0]
    try:
        disk = shop.stack(bytes(tar), below=shop.empty(SMALL_DISK))
    except AenvError as error:
        assert "\n" not in error.message
    else:
        shop.check(disk)
