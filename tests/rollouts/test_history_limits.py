"""The bounds of histories and events. These tests need no node."""

import asyncio
import sqlite3
from contextlib import closing
from datetime import timedelta

import pytest

from aenv_cli.errors import NoSpace, NotFound
from aenv_cli.runtime.coordinator import Standalone
from aenv_cli.runtime.history import Events, History, HistoryDatabase, Removal, StepReferences, database
from aenv_cli.runtime.records import Sandbox, SandboxOptions, now

ID = "a" * 20
SANDBOX = Sandbox(
    id=ID,
    options=SandboxOptions(name="web", record=True),
    state="running",
    **dict.fromkeys(("template_id", "snapshot_id"), "t"),
    **dict.fromkeys(("cpus", "memory_mb", "disk_mb"), 1),
    **dict.fromkeys(("created_at", "started_at"), now()),
)


class Recorder:
    """Stands in for the catalog's snapshots, and for the machine that they are taken of."""

    def __init__(self, path) -> None:
        self.kept, self.failure = set(), None
        self.database = HistoryDatabase(path)
        look_up = {ID: SANDBOX, "web": SANDBOX}.get
        self.history = History(self.database, Events(), self, look_up, self.save)
        self.resolve = StepReferences(self.history, self, look_up, Standalone()).resolve

    def numbers(self, _):
        return self.kept

    def remove(self, _, number):
        self.kept.discard(number)

    def name(self, sandbox_id, number):
        return f"{sandbox_id}@{number}"

    def exactly(self, name):
        return name == "web@7" or name in {f"{ID}@{number}" for number in self.kept}

    async def save(self, _, name):
        if self.failure:
            raise self.failure
        self.kept.add(int(name.partition("@")[2]))

    async def run(self, count=1):
        for _ in range(count):
            self.history.begin(ID, "command", "true")
            step = await self.history.end(ID, "command", 0, "exited")
        return step


@pytest.fixture
def recorder(tmp_path):
    recorder = Recorder(tmp_path / "history.db")
    with closing(recorder.database):
        yield recorder


def test_only_the_last_steps_and_their_snapshots_are_kept(recorder):
    asyncio.run(recorder.run(database.STEP_LIMIT + 2))
    history = recorder.history.find("web")
    assert [step.number for step in history.steps] == sorted(recorder.kept) == [*range(3, 1003)]
    assert history.missing == "only the last 1000 steps are kept"


def test_a_snapshot_that_fails_keeps_the_result_and_says_why_later(recorder):
    recorder.failure = NoSpace("the disk is full")
    assert asyncio.run(recorder.run()).status == 0
    with pytest.raises(NotFound, match="step 1: the disk is full"):
        asyncio.run(recorder.resolve("web@1"))


@pytest.mark.parametrize(
    "text",
    ["web", "web@7", "web@latest", "web@-1", "web@\u0661", "web@sha256:" + "1" * 64, "oci:/images/web@1"],
)
def test_other_uses_of_the_at_sign_are_left_alone(recorder, text):
    asyncio.run(recorder.run())
    assert asyncio.run(recorder.resolve(text)) == text


@pytest.mark.parametrize("damage", ["newer", "garbage"])
def test_a_file_that_cannot_be_used_is_left_alone_and_no_step_takes_a_recorded_number(tmp_path, damage):
    path = tmp_path / "history.db"
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version=99")
    if damage == "garbage":
        path.write_bytes(b"garbage" * 1000)
    before, recorder = path.read_bytes(), Recorder(path)
    recorder.kept |= {1, 2}
    with closing(recorder.database):
        assert asyncio.run(recorder.run()).number == 3
        assert recorder.history.find("web").missing
    assert path.read_bytes() == before


def test_removals_are_forgotten_by_age_and_by_number(recorder, monkeypatch):
    for age in range(4):
        time = now() - timedelta(hours=age)
        recorder.database.add_removal(Removal(sandbox_id=f"id{age}", name="same", time=time, cause="removed"))
    assert recorder.database.removal("same").sandbox_id == "id0" and not recorder.database.removal("id")
    assert recorder.database.outdated(now() - timedelta(minutes=150)) == ["id3"]
    monkeypatch.setattr(database, "REMOVAL_LIMIT", 2)
    assert recorder.database.outdated(now() - timedelta(days=1)) == ["id2", "id3"]


def test_a_slow_reader_is_told_of_a_gap_and_holds_up_no_other():
    async def read() -> list[list[str]]:
        events = Events(backlog=3)
        slow, quick, prompt = events.read(), events.read(), []
        for kind in "abcde":
            waiting = asyncio.ensure_future(anext(quick))
            await asyncio.sleep(0)
            events.publish(kind, SANDBOX)
            prompt.append((await waiting).kind)
        replay = events.read(now() - timedelta(hours=1), now())
        return [prompt, [(await anext(slow)).kind for _ in range(4)], [one.kind async for one in replay]]

    assert asyncio.run(read()) == [[*"abcde"], ["gap", *"cde"], ["gap", *"cde"]]
