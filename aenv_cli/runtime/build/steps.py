"""The steps that Dockerfiles and E2B's SDKs have in common."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass

from e2b_dockerfile_utils import ShellLex

from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.agent import Agent, Owner
from aenv_cli.runtime.build.copying import Copy, Source, make_folder
from aenv_cli.runtime.build.log import BuildLog
from aenv_cli.runtime.build.stage import Stage
from aenv_cli.runtime.build.trees import absolute

# The most that the kernel passes to a program in one variable.
VALUE_LIMIT = 128 << 10
_TITLE_LENGTH = 200


@dataclass(frozen=True)
class LateSources:
    """Sources that take a boot to list. They are opened only if the cache lacks the step."""

    facts: object
    open: Callable[[], AbstractAsyncContextManager[Sequence[Source]]]


def title_of(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _TITLE_LENGTH else f"{line[:_TITLE_LENGTH]}..."


def expand(word: str, variables: Mapping[str, str], escape: str = "\\") -> str:
    """Replace variables, and remove escapes and quotes."""
    longest = max(map(len, variables.values()), default=0)
    if word.count("$") * longest > VALUE_LIMIT << 8:
        raise InvalidInput(f"{title_of(word)!r} names too many long variables")
    try:
        lexer = ShellLex(escape, env=variables, skip_unset_env=False)
        expanded = lexer.process_word(word)
    except ValueError as error:
        raise InvalidInput(title_of(str(error)), hint="check its quotes and braces") from None
    if len(expanded) > max(VALUE_LIMIT, len(word)):
        raise InvalidInput(f"{title_of(word)!r} grows past the limit of {VALUE_LIMIT >> 10} KiB")
    return expanded


def expand_text(text: str, variables: Mapping[str, str]) -> str:
    """Replace variables in text whose quotes and backslashes are its own. Only `\\$` is an escape."""
    escaped = re.sub(r'\\(?!\$)|"', r"\\\g<0>", text)
    return expand(f'"{escaped}"', variables)


def check_variable(name: str) -> None:
    if not name or "=" in name:
        raise InvalidInput(f"{name!r} cannot name a variable")


def parse_mode(text: str) -> int | None:
    if text and not re.fullmatch(r"0*[0-7]{1,4}", text):
        raise InvalidInput(f"{text!r} is not a mode", hint="write it in octal, such as 755")
    return int(text, 8) if text else None


async def enter_folder(stage: Stage, title: str, path: str) -> None:
    """The folders that are new belong to the current user."""
    folder, user = absolute(path, stage.config.workdir), stage.config.user

    async def action(agent: Agent) -> None:
        await make_folder(agent.files, folder, await agent.user(user) if user else None)

    await stage.change(title, ["folder", folder, user], action)
    stage.configure(workdir=folder)


async def copy(
    stage: Stage,
    log: BuildLog,
    title: str,
    sources: Sequence[Source] | LateSources,
    destination: str,
    *,
    owner: str,
    mode: int | None,
    from_home: bool = False,
) -> None:
    """Without an `owner`, files keep their own. `from_home` stands in for a missing working folder."""
    config = stage.config
    into = posixpath.basename(destination) in ("", ".", "..")
    if not isinstance(sources, LateSources):
        known = sources
        prints = [source.fingerprint(with_owners=not owner) for source in known]
        sources = LateSources(prints, lambda: nullcontext(known))

    async def action(agent: Agent) -> None:
        start = config.workdir or ((await agent.user(config.user)).home if from_home else "/")
        copier = Copy(agent.files, await _owner(agent, owner), mode)
        async with sources.open() as found:
            if len(found) > 1 and not into and not any(source.item.is_folder for source in found):
                raise InvalidInput(
                    f"several files cannot all become {destination}", hint="end the destination with /"
                )
            for source in found:
                await copier.place(source, absolute(destination, start), into=into or len(found) > 1)
        if copier.skipped:
            log.say(f"Left out {len(copier.skipped)} devices or pipes, such as {copier.skipped[0]}", "warn")

    facts = ["copy", sources.facts, destination, config.workdir, from_home and config.user, owner, mode]
    await stage.change(title, facts, action)


async def _owner(agent: Agent, owner: str) -> Owner | None:
    """As in Docker, a bare number is the group too."""
    return await agent.user(f"{owner}:{owner}" if owner.isdecimal() else owner) if owner else None
