"""Downloads from a guest that lies."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv_cli.client.trees import unpack
from aenv_cli.errors import AenvError, CorruptData, RemoteError
from aenv_cli.frames import Decoder, Kind, frame


def entry(name, kind, target=""):
    fields = {"name": name, "kind": kind, "mode": 0o7777, "size": 0, "mtimeNs": 1, "target": target}
    return Kind.EVENT, json.dumps(fields).encode()


def extract(folder, frames):
    unpack(frames, str(folder / "inside"), "name", overwrite=True, skipped=[])


@given(data=st.data())
def test_nothing_outside_the_destination_changes(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("copy")
    (folder / "outside").mkdir(0o700)
    (folder / "outside/secret").write_text("mine")
    outside = [folder / "outside", folder / "outside/secret"]
    before = [path.stat() for path in outside]
    names = st.sampled_from(
        ["", "a", "a/secret", "a/new", "../outside/new", "a/../..", str(outside[1]), "a\0"]
    )
    entries = st.builds(
        entry, names, st.sampled_from(["file", "folder", "link"]), st.sampled_from([*map(str, outside), ".."])
    )
    frames = data.draw(st.lists(entries | st.just((Kind.DATA, b"theirs")), max_size=6))
    with suppress(AenvError):
        extract(folder, [entry("", "folder"), *frames])
    assert [path.stat() for path in outside] == before
    assert sorted(path.name for path in folder.iterdir()) == ["inside", "outside"]


@pytest.mark.parametrize(
    "frames",
    [
        pytest.param([entry("", "link", "/")], id="the source as a link"),
        pytest.param(
            [entry("", "folder"), entry("a", "link", ".."), entry("a/b", "file")], id="through a link"
        ),
        pytest.param([entry("", "folder"), entry("a", "link", ".."), entry("a", "folder")], id="onto a link"),
        pytest.param([entry("", "folder"), entry("../b", "file")], id="upwards"),
    ],
)
def test_escapes_are_refused(tmp_path, frames):
    with pytest.raises(AenvError):
        extract(tmp_path, frames)
    assert {path.name for path in tmp_path.iterdir()} <= {"inside"}


def test_a_broken_stream_leaves_the_old_file(tmp_path):
    def frames():
        yield from (entry("", "file"), (Kind.DATA, b"half"))
        raise RemoteError("lost")

    (tmp_path / "inside").write_text("old")
    with pytest.raises(RemoteError):
        extract(tmp_path, frames())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@given(st.lists(st.tuples(st.sampled_from(Kind), st.binary(max_size=20))), st.integers(1, 9))
def test_frames_survive_any_split(frames, size):
    data, decoder = b"".join(frame(*one) for one in frames), Decoder()
    assert [one for at in range(0, len(data), size) for one in decoder.feed(data[at : at + size])] == frames


def test_an_oversized_frame_is_refused_at_its_header():
    with pytest.raises(CorruptData):
        Decoder(limit=4).feed(frame(Kind.DATA, b"12345")[:5])
