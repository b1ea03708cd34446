"""What a build reads, without any machine: Dockerfiles, contexts, archives and apt's sources."""

import asyncio
import bz2
import gzip
import io
import lzma
import os
import tarfile
from contextlib import closing

import pytest
import zstandard

from aenv_cli.client.context import BuildContext
from aenv_cli.dockerfile import parse_dockerfile
from aenv_cli.dockerfile.words import expand
from aenv_cli.errors import CorruptData, InvalidInput, LimitExceeded, MissingDependency
from aenv_cli.registry.progress import no_progress
from aenv_cli.runtime.boot.archives import distribution_archives
from aenv_cli.runtime.build import archive as archive_module
from aenv_cli.runtime.build.archive import Archive, NoArchive
from aenv_cli.runtime.build.names import split_tag
from aenv_cli.runtime.build.sdk import expand_text
from aenv_cli.runtime.build.trees import matches
from aenv_cli.runtime.build.uploads import Uploads
from tests.build.helpers import write_files
from tests.support.oci import tar_of


@pytest.mark.parametrize(("text", "message"), [
    ("FROM a\nONBUILD FROM x", "line 2: FROM cannot be an ONBUILD trigger"),
    ("FROM a\nonbuild onbuild RUN x", "line 2: ONBUILD cannot be an ONBUILD trigger"),
    ("FROM a\nONBUILD", "line 2: ONBUILD needs an argument"),
    ("FROM a\n\nFETCH x", "line 3: unknown instruction: FETCH"),
    ("FROM a\nRUN --network=lan x", "line 2: --network takes default or none or host, not 'lan'"),
    ("FROM a\nadd --parents a b", "line 2: ADD has no flag --parents"),
    ("FROM a\nCOPY --parents=yes a b", "line 2: --parents takes true or false"),
    ("FROM a\nCOPY a", "line 2: COPY needs a source and a destination"),
    ("FROM a\nRUN []", "line 2: RUN needs an argument"),
    ("FROM a\nSHELL bash", "line 2: SHELL takes a JSON list"),
    ("FROM a\nHEALTHCHECK CMD", "line 2: HEALTHCHECK takes"),
    ("FROM a\nRUN <<END\nx", "line 2: unterminated heredoc"),
    ('FROM a\nRUN ["\\u0000"]', "line 2: RUN holds a NUL"),
    ("RUN x\nFROM a", "line 1: RUN comes before any FROM"),
    ("FROM a b", "line 1: write FROM IMAGE"),
    ("# only a comment", "has no FROM"),
    pytest.param("FROM a\n" * 1001, "limit of 1000 instructions", id="long"),
])  # fmt: skip
def test_what_cannot_be_built_is_named_with_its_line(text, message):
    with pytest.raises(InvalidInput, match=message):
        parse_dockerfile(text)


@pytest.mark.parametrize(("instruction", "sent"), [
    ("RUN x", ""),
    ("COPY --from=other a /", ""),
    ("RUN --mount=type=cache,target=/a --mount=from=other,target=/b x", ""),
    ("RUN --mount=src=a/one,target=/one x", "a a/one"),
    ("RUN --mount=target=. x", ".dockerignore Dockerfile a a/one a/two.txt b b/three.txt big/kept link"),
    ("COPY --parents a/./**/*.txt /", "a a/one a/two.txt"),
    ("COPY ./a/ /", "a a/one a/two.txt"),
    ("ADD [abD]*/*.txt https://localhost/x /", "a a/two.txt b b/three.txt"),
    ("COPY b/$NAME /", "b b/three.txt"),
    ("COPY link/one /", "a a/one a/two.txt link"),
    ("COPY ../../b /", "b b/three.txt"),
    ("COPY . /", ".dockerignore Dockerfile a a/one a/two.txt b b/three.txt big/kept link"),
])  # fmt: skip
def test_only_what_the_dockerfile_can_name_is_sent(tmp_path, instruction, sent):
    write_files(tmp_path, dict.fromkeys(("a/one", "a/two.txt", "b/three.txt", "big/kept", "big/blob"), ""))
    write_files(tmp_path, {"Dockerfile": f"FROM x\n{instruction}", ".dockerignore": "\ufeffbig\r\n!big/kept"})
    (tmp_path / "link").symlink_to("a")
    with BuildContext.find(tmp_path, None).packed() as (key, file), tarfile.open(fileobj=file) as tar:
        assert (" ".join(tar.getnames()), bool(key)) == (sent, bool(sent))


def read_matches(folder, data, pattern):
    async def read(archive):
        found = await matches(archive, pattern)
        return {name: b"".join([chunk async for chunk in archive.content(item)]) for name, item in found}

    with closing(Archive(folder)) as archive:
        archive.add_tar(io.BytesIO(data), no_progress)
        assert list(folder.iterdir()) == []
        return asyncio.run(read(archive))


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress, lzma.compress, zstandard.compress])
def test_an_archives_names_and_links_stay_inside_it(tmp_path, compress):
    entries = {"../../up": b"1", "etc/passwd": b"2", "out": "/etc/passwd", "back": "../../up", "loop": "loop"}
    data = compress(tar_of({**entries, "root": "/", "root/through": b"3", "host": "/etc/hostname"}))
    expected = {"up": b"1", "out": b"2", "back": b"1", "through": b"3", "etc": b"", "root": b""}
    assert read_matches(tmp_path, data, "*") == expected
    with pytest.raises(CorruptData):
        read_matches(tmp_path, compress(tar_of({"f": bytes(range(256)) * 99})[:9000]), "*")
    with pytest.raises(NoArchive):
        read_matches(tmp_path, compress(b"plain text\n" * 99), "*")


def test_an_archive_cannot_unpack_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(archive_module, "UNPACKED_LIMIT", 1 << 20)
    with pytest.raises(LimitExceeded):
        read_matches(tmp_path, gzip.compress(tar_of({"a": bytes(1 << 20), "b": b"x"})), "*")


def test_expansion():
    assert (
        expand_text("""'$A' "${A}" \\$A \\n $(x) ${B:-b} \\""", {"A": "1"}) == """'1' "1" $A \\n $(x) b \\"""
    )
    with pytest.raises(InvalidInput, match="limit of 128 KiB"):
        expand("$A$A", {"A": "x" * 100_000})


@pytest.mark.parametrize(("reference", "parts"), [
    ("a", ("a", "")), ("team/a:v1", ("team/a", "v1")), ("host:5000/a", ("host:5000/a", "")),
    ("a:", ("a:", "")),
])  # fmt: skip
def test_split_tag(reference, parts):
    assert split_tag(reference) == parts


def test_only_the_distributions_own_archives_are_used(tmp_path):
    (tmp_path / "mirrors").write_text(
        "# nearest first\nhttp://one.test/ubuntu\tpriority:1\nhttp://two.test/ubuntu\n"
    )
    listing = f"""Ubuntu mirror+file:{tmp_path}/mirrors/ noble main
Ubuntu mirror+file:{tmp_path}/mirrors/ noble universe
Ubuntu http://one.test/ubuntu noble-backports main
Vendor http://vendor.test/ noble main
"""
    assert distribution_archives(listing, "noble") == (
        "/usr/share/keyrings/ubuntu-archive-keyring.gpg",
        ["deb http://one.test/ubuntu noble main universe"],
    )
    with pytest.raises(MissingDependency, match="no archive"):
        distribution_archives(listing, "jammy")


def test_an_upload_is_kept_for_as_long_as_it_is_used(tmp_path):
    write_files(tmp_path, {"used": "1", "unused": "22", ".partial": ""})
    uploads = Uploads(tmp_path)
    for name in ("used", "unused"):
        os.utime(tmp_path / name, (0, 0))
    assert uploads.has("used")
    assert uploads.prune() == 2
    assert os.listdir(tmp_path) == ["used"]
