"""What a verb says of itself, for its help, its man page and the completions."""

import importlib
import inspect
import textwrap
from collections.abc import Callable
from shutil import get_terminal_size
from typing import Any, NamedTuple, get_type_hints

import typer.main
from typer.core import TyperArgument, TyperCommand, TyperOption

from aenv_cli.commands.verbs import SECTIONS, Verb

SUMMARY = "Forkable microVM sandboxes for agent training."
FIRST_STEPS = [
    "aenv start                        # a shell in the built-in template",
    "aenv pull ubuntu:22.04 --name ubuntu",
    "id=$(aenv start -d ubuntu)",
    "aenv exec $id uname -a",
    "aenv fork $id -n 8",
]
HELP_OPTIONS = ("-h", "--help")
_WIDEST = 100
_WIDEST_TERM = 28


class Page(NamedTuple):
    usage: str
    # The first is the summary.
    paragraphs: list[str]
    arguments: list[tuple[str, str]]
    options: list[tuple[str, str]]
    examples: list[str]


def _function(verb: Verb) -> Callable[..., object]:
    module, _, name = verb.target.partition(":")
    function: Callable[..., object] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return function


def summary_of(verb: Verb) -> str:
    return (inspect.getdoc(_function(verb)) or "").partition("\n")[0]


def command_of(verb: Verb) -> TyperCommand:
    class Command(TyperCommand):
        def get_help(self, ctx: object) -> str:
            return _help(verb)

        def get_help_option(self, ctx: Any) -> TyperOption | None:
            if option := super().get_help_option(ctx):
                _skip_needless_conversion(option, bool)
            return option

    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(cls=Command, context_settings={"help_option_names": list(HELP_OPTIONS)})(_function(verb))
    command = typer.main.get_command(app)
    assert isinstance(command, Command)
    hints = get_type_hints(_function(verb))
    for parameter in command.params:
        assert isinstance(parameter, TyperArgument | TyperOption)
        _skip_needless_conversion(parameter, hints[parameter.name or ""])
    return command


def _skip_needless_conversion(parameter: TyperArgument | TyperOption, hint: object) -> None:
    """typer converts values with pydantic, whose import would be a third of a command's time."""
    convert = parameter.process_value

    def process(context: Any, value: Any) -> Any:
        if parameter.value_is_missing(value):
            return convert(context, value) if parameter.required else None
        if hint in (list[str], list[str] | None):
            return list(value)  # The parser gives an argument's words as a tuple.
        if hint is str or (value is parameter.default and type(value) in (int, float)):
            return value
        return convert(context, value)

    setattr(parameter, "process_value", process)  # noqa: B010


def options_of(command: TyperCommand) -> dict[str, TyperOption]:
    return {name: one for one in command.params if isinstance(one, TyperOption) for name in one.opts}


def arguments_of(command: TyperCommand) -> list[TyperArgument]:
    return [one for one in command.params if isinstance(one, TyperArgument)]


def metavar_of(parameter: TyperArgument | TyperOption) -> str:
    return parameter.metavar or (parameter.name or "").upper()


def _described(parameter: TyperArgument | TyperOption) -> str:
    default = f" Default: {parameter.default}" if parameter.default and parameter.show_default else ""
    return (parameter.help or "") + default


def page_of(verb: Verb) -> Page:
    command = command_of(verb)
    lines = (inspect.getdoc(_function(verb)) or "").splitlines()
    prose = "\n".join(line for line in lines if not line.startswith("$ ")).strip()
    paragraphs = [" ".join(paragraph.split()) for paragraph in prose.split("\n\n")]
    if verb.aliases:
        paragraphs.append(f"Also spelt: {', '.join(f'aenv {alias}' for alias in verb.aliases)}.")
    options = [
        (
            ", ".join(sorted(one.opts, key=len)) + ("" if one.is_flag else f" {metavar_of(one)}"),
            _described(one),
        )
        for one in dict.fromkeys(options_of(command).values())
        if not one.hidden
    ]
    arguments = [(metavar_of(one), _described(one)) for one in arguments_of(command)]
    return Page(
        usage=" ".join(["aenv", verb.name, *["[OPTIONS]"] * bool(options), *(name for name, _ in arguments)]),
        paragraphs=paragraphs,
        arguments=[(name.strip("[]."), text) for name, text in arguments],
        options=options,
        examples=[line[2:] for line in lines if line.startswith("$ ")],
    )


def _wrap(text: str, first: str = "") -> str:
    width = max(min(get_terminal_size((_WIDEST, 0)).columns, _WIDEST), 2 * _WIDEST_TERM)
    return textwrap.fill(
        text, width, initial_indent=first, subsequent_indent=" " * len(first), break_on_hyphens=False
    )


def _section(title: str, rows: list[tuple[str, str]], width: int) -> list[str]:
    lines = [
        _wrap(text, f"  {term:<{width}}  ")
        if len(term) <= width
        else f"  {term}\n{_wrap(text, ' ' * (width + 4))}"
        for term, text in rows
    ]
    return ["\n".join([f"{title}:", *lines])] if rows else []


def _examples(lines: list[str]) -> list[str]:
    return ["\n  ".join(["Examples:", *lines])] if lines else []


def _help(verb: Verb) -> str:
    page = page_of(verb)
    width = max(
        (len(term) for term, _ in page.arguments + page.options if len(term) <= _WIDEST_TERM), default=0
    )
    return "\n\n".join(
        [
            f"Usage: {page.usage}",
            *map(_wrap, page.paragraphs),
            *_section("Arguments", page.arguments, width),
            *_section("Options", page.options, width),
            *_examples(page.examples),
        ]
    )


def overview(group: str = "") -> str:
    """List all verbs, or those of a group such as `snapshot`."""
    prefix = f"{group} " if group else ""
    parts = [f"Usage: aenv {prefix}COMMAND [ARGUMENTS]", *([] if group else [SUMMARY])]
    for title, verbs in SECTIONS.items():
        rows = [(verb.name, summary_of(verb)) for verb in verbs if verb.name.startswith(prefix)]
        parts += _section(title, rows, len("snapshot create"))
    parts += _examples([] if group else FIRST_STEPS)
    return "\n\n".join([*parts, "`aenv COMMAND --help` has the options and more examples."])
