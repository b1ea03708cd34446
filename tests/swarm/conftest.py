from contextlib import ExitStack

import pytest

from aenv_cli.runtime.storage.swarm import download, links
from tests.registry.hosts import manifest_of, noise
from tests.swarm.members import MIB, Member

# More than a region, and with a short last block.
DATA = noise(10 * MIB + 512)


class World:
    """A layer in a store, whose `author` is no member unless a test has it meet the others."""

    def __init__(self, folder, stack) -> None:
        self._folder, self._stack, self._count = folder, stack, 0
        self.store_folder = folder / "store"
        self.store = self.store_folder.as_uri()
        self.author = Member(folder / "author", stack)
        self.layer = self.author.new_layer(DATA)
        self.author.push(manifest_of(self.layer), f"{self.store}/s", holder=self.author.id)

    def member(self, **options) -> Member:
        self._count += 1
        member = Member(self._folder / f"node{self._count}", self._stack, **options)
        member.pull(f"{self.store}/s")
        return member

    def meet(self, *members: Member) -> None:
        for member in members:
            member.meet(list(members), self.store)

    def cluster(self, count: int, *others: Member) -> list[Member]:
        members = [self.member() for _ in range(count)]
        self.meet(*members, *others)
        return members

    def read(self, member: Member, offset: int = 0, length: int = len(DATA)) -> None:
        assert member.open(self.layer).read_at(offset, length) == DATA[offset : offset + length]


@pytest.fixture
def world(tmp_path, monkeypatch):
    # A busy machine must not pass for a slow peer.
    monkeypatch.setattr(links, "ANSWER_SECONDS", 60)
    monkeypatch.setattr(links, "SLOW_SECONDS", 60)
    monkeypatch.setattr(download, "PATIENCE_SECONDS", 60)
    with ExitStack() as stack:
        yield World(tmp_path, stack)
