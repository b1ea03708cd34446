"""The one document that lists the projects, their keys and the shared templates."""

import hashlib
from datetime import datetime
from typing import Literal

from aenv_cli.registry.documents import parse
from aenv_cli.registry.manifest import Record
from aenv_cli.runtime.projects import GRANTS, Caller
from aenv_cli.runtime.records import is_token, new_token

# E2B's older SDKs take no key of another shape.
KEY_PREFIX = "e2b_"


def new_key() -> str:
    return KEY_PREFIX + new_token()


def is_key(text: str) -> bool:
    """Whether it has the checksum of a project's key. By that any node keeps it from a guest."""
    return text.startswith(KEY_PREFIX) and is_token(text.removeprefix(KEY_PREFIX))


def digest_of(key: str) -> str:
    """A key has 144 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(key.encode()).hexdigest()


class Project(Record):
    name: str
    created_at: datetime
    # The quotas. None is no limit.
    sandboxes: int | None = None
    memory_mb: int | None = None
    disk_mb: int | None = None
    # A newer node may have written one that this release does not know.
    grants: tuple[str, ...] = ()


class Key(Record):
    id: str
    name: str
    project: str
    created_at: datetime
    # Of its checksum, so that a holder can tell which key is theirs.
    ending: str


class Directory(Record):
    version: Literal[1] = 1
    projects: dict[str, Project] = {}
    # By their digests.
    keys: dict[str, Key] = {}
    # Names of the operator's templates.
    shared: frozenset[str] = frozenset()

    @classmethod
    def read(cls, text: bytes) -> "Directory":
        return parse(cls, text, "the list of projects", hint="restore it from a backup")

    def caller(self, project: str, digest: str = "") -> Caller:
        given = self.projects[project].grants
        return Caller(project, frozenset(one for one in GRANTS if one in given), self.shared, digest)
