"""A build as Docker's clients send it: one tar, which also holds the Dockerfile."""

import posixpath
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field

from e2b_dockerfile_utils import PatternMatcher

from aenv_cli.dockerfile.words import absolute
from aenv_cli.errors import InvalidInput, LimitExceeded
from aenv_cli.files import decode_text
from aenv_cli.runtime.build import DockerfilePlan
from aenv_cli.runtime.build.archive import Archive
from aenv_cli.runtime.build.dockerfile import Locate
from aenv_cli.runtime.build.workshop import Workshop
from aenv_cli.runtime.records import Snapshot
from aenv_cli.runtime.templates import Shape

TEXT_LIMIT = 1 << 20
_USUAL_NAME, _IGNORE_FILE = "Dockerfile", ".dockerignore"


@dataclass(frozen=True)
class ContextPlan:
    dockerfile: str = ""
    arguments: Mapping[str, str] = field(default_factory=dict)
    target: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    force: bool = False
    # Whether base images that came from a registry are pulled again.
    pull: bool = False
    online: bool = True
    # The node fills in these three, but for the shape's architecture.
    context: str = ""
    shape: Shape = field(default_factory=Shape)
    locate: Locate | None = None

    async def carry_out(self, workshop: Workshop) -> Snapshot:
        files, name = await workshop.upload(self.context), self.dockerfile or _USUAL_NAME
        if name == _USUAL_NAME and not await files.find(absolute(name)):
            name = name.lower()
        if (text := await _read(files, name)) is None:
            raise InvalidInput(f"Cannot locate specified Dockerfile: {self.dockerfile or _USUAL_NAME}")
        await _drop_if_ignored(files, [name, _IGNORE_FILE])
        plan = DockerfilePlan(
            text=text,
            context=self.context,
            arguments=self.arguments,
            target=self.target,
            shape=self.shape,
            force=self.force,
            trigger_paths=("/",),
            labels=self.labels,
            online=self.online,
            locate=self.locate,
        )
        return await plan.carry_out(workshop)


async def _read(files: Archive, name: str) -> str | None:
    item = await files.find(absolute(name))
    if not item or not stat.S_ISREG(item.mode):
        return None
    if item.size > TEXT_LIMIT:
        raise LimitExceeded(f"{name} is over the limit of {TEXT_LIMIT >> 20} MiB")
    return decode_text(b"".join([chunk async for chunk in files.content(item)]), name)


async def _drop_if_ignored(files: Archive, names: list[str]) -> None:
    """The client has left out all else that .dockerignore lists, but had to send these."""
    try:
        ignored = PatternMatcher((await _read(files, _IGNORE_FILE) or "").split("\n"))
    except ValueError as error:
        raise InvalidInput(f"{_IGNORE_FILE}: {error}", hint="correct the pattern") from None
    for path in map(absolute, names):
        if ignored.matches(posixpath.relpath(path, "/")):
            files.remove(path)
