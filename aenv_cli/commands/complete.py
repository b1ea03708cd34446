"""`aenv __complete WORD...`, which the shells' completions call with the words up to the cursor.

It prints a candidate a line, with its description after a tab, or the one line `:files`.
"""

from collections.abc import Iterator
from contextlib import suppress

from typer.core import TyperArgument, TyperOption

from aenv_cli.client import Client
from aenv_cli.commands.manual import arguments_of, command_of, metavar_of, options_of, summary_of
from aenv_cli.commands.verbs import GROUP_ALIASES, GROUP_DEFAULTS, SPELLINGS, VERBS, Verb
from aenv_cli.errors import AenvError

_FILES = ":files"
# What each metavar stands for.
_EVERYTHING = ("sandbox", "snapshot", "template")
_NAMES: dict[str, tuple[str, ...]] = {
    "SANDBOX": ("sandbox",),
    "TEMPLATE": ("template",),
    "NETWORK": ("network",),
    "VOLUME": ("volume",),
    "SECRET": ("secret",),
    **dict.fromkeys(("SNAPSHOT", "TARGET"), ("snapshot", "template")),
    **dict.fromkeys(("OLD", "NEW", "ROOT", "OBJECT"), _EVERYTHING),
}
_PATHS = ("FILE", "LOCAL", "FROM", "TO", "DOCKERFILE", "CONTEXT")
Candidate = tuple[str, str]


def complete(words: list[str]) -> None:
    *before, current = words or [""]
    with suppress(AenvError):
        for word, description in _candidates(before, current):
            if word == _FILES or word.startswith(current):
                print(f"{word}\t{description}" if description else word)


def _candidates(before: list[str], current: str) -> Iterator[Candidate]:
    before = before[1:] if before[:1] == ["help"] else before
    if not before:
        firsts = {verb.name.split()[0]: verb for verb in reversed(VERBS)}
        firsts |= {name: verb for name, verb in SPELLINGS.items() if " " not in name and name not in firsts}
        for name in sorted(firsts):
            if name.startswith(current):
                yield name, summary_of(firsts[name])
        return
    group, *rest = GROUP_ALIASES.get(before[0], before[0]), *before[1:]
    if rest and (verb := SPELLINGS.get(f"{group} {rest[0]}")):
        yield from _arguments(verb, rest[1:], current)
        return
    if not rest:
        members = (verb for verb in VERBS if verb.name.startswith(f"{group} "))
        yield from ((verb.name.split()[1], summary_of(verb)) for verb in members)
    if verb := SPELLINGS.get(GROUP_DEFAULTS.get(group, group)):
        yield from _arguments(verb, rest, current)


def _arguments(verb: Verb, before: list[str], current: str) -> Iterator[Candidate]:
    command = command_of(verb)
    options = options_of(command)
    positionals = arguments_of(command)
    count, awaited = 0, None
    for word in before:
        if awaited or word.startswith("-"):
            awaited = options[word] if not awaited and word in options and not options[word].is_flag else None
        else:
            count += 1
    if verb.runs_command and (count > 1 or "--" in before[-1:] * count):
        return
    if awaited:
        yield from _values(awaited, current)
    elif current.startswith("-"):
        yield from ((name, option.help or "") for name, option in options.items() if not option.hidden)
        yield "--help", "Show the help."
    elif count < len(positionals) or (positionals and positionals[-1].nargs == -1):
        yield from _values(positionals[min(count, len(positionals) - 1)], current)


def _values(parameter: TyperArgument | TyperOption, current: str) -> Iterator[Candidate]:
    metavar = metavar_of(parameter).strip("[].")
    if "|" in metavar:
        yield from ((choice, "") for choice in metavar.split("|") if choice not in _NAMES)
        metavar = metavar.rpartition("|")[2]
    if metavar in _PATHS:
        yield _FILES, ""
    elif kinds := _NAMES.get(metavar):
        with Client() as client:
            if client.connection.url or client.connection.home.catalog.exists():
                yield from _names(client, kinds, current)


def _names(client: Client, kinds: tuple[str, ...], current: str) -> Iterator[Candidate]:
    """What has a name is offered by its ID only once that has been begun."""
    found: list[tuple[tuple[str, ...], str, str]] = []
    if "sandbox" in kinds:
        found += [
            ((one.name,) * bool(one.name), one.id, f"{one.state}, {one.template}")
            for one in client.sandboxes()
        ]
    if "volume" in kinds:
        found += [((one.name,), one.id, one.mode or one.kind) for one in client.volumes.list()]
    if "snapshot" in kinds or "template" in kinds:
        found += [(one.names, one.id, one.kind) for one in client.snapshots() if one.kind in kinds]
    if "secret" in kinds:
        found += [((one.name,), one.id, f"version {one.version}") for one in client.secrets.list()]
    if "network" in kinds:
        found += [((one.name,), one.id, f"{len(one.members)} members") for one in client.networks.list()]
    for names, identifier, description in found:
        yield from ((name, description) for name in names)
        if current or not names:
            yield identifier, description
