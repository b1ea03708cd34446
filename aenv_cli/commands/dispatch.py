"""From the arguments to a verb, and from its failure to one line and an exit code."""

import importlib
import inspect
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from aenv_cli import __version__
from aenv_cli.commands.output import complain
from aenv_cli.commands.verbs import GROUP_ALIASES, GROUP_DEFAULTS, SECTIONS, VERBS, Verb
from aenv_cli.errors import AenvError

if TYPE_CHECKING:
    from typer.core import TyperCommand

SUMMARY = "Forkable microVM sandboxes for agent training."
FIRST_STEPS = [
    "aenv start                        # a shell in the built-in template",
    "aenv pull ubuntu:22.04 --name ubuntu",
    "id=$(aenv start -d ubuntu)",
    "aenv exec $id uname -a",
    "aenv fork $id -n 8",
]
WRONG_USAGE = 2
# For the verbs whose other exit codes are a guest's command's.
OWN_FAILURE = 125
_HELP = ("-h", "--help")


class UsageError(AenvError):
    pass


class Terminated(BaseException):
    """Unwinds the stack, as KeyboardInterrupt does, before we die of another signal."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


def main() -> NoReturn:
    # httpx would import a command line of its own, with click, rich and pygments: half of our start-up.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    verb = None
    try:
        verb, arguments = _choose(sys.argv[1:])
        status = _run(verb, arguments) if verb else 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        _die_of(signal.SIGINT)
    except Terminated as end:
        _die_of(end.signal)
    except BrokenPipeError:
        _die_of(signal.SIGPIPE)
    except (AenvError, OSError) as error:
        complain(error if isinstance(error, AenvError) else _explain(error))
        failed = WRONG_USAGE if isinstance(error, UsageError) else 1
        status = OWN_FAILURE if verb and verb.runs_command else failed
    # Nothing is left to flush, and a thread may still be waiting for input.
    os._exit(status)


def _explain(error: OSError) -> AenvError:
    where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
    return AenvError(f"{where}{error.strerror or error}")


def _die_of(number: signal.Signals) -> NoReturn:
    """A shell's loop stops at Ctrl-C only if its child really dies of the signal."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)


def _choose(words: list[str]) -> tuple[Verb | None, list[str]]:
    """Return the verb and its arguments, or no verb where printing the version or an overview is all."""
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    if not words or words[0] in _HELP:
        print(_overview())
        return None, []
    if words[0] in ("--version", "-V", "version"):
        print(f"aenv {__version__}")
        return None, []
    words = [GROUP_ALIASES.get(words[0], words[0]), *words[1:]]
    spellings = {name: verb for verb in VERBS for name in (verb.name, *verb.aliases)}
    for count in (2, 1):
        if verb := spellings.get(" ".join(words[:count])):
            return verb, words[count:]
    group = words[0]
    members = [name.split()[1] for name in spellings if name.startswith(f"{group} ")]
    if not members:
        raise _unknown(group, [name.split()[0] for name in spellings], "aenv")
    if len(words) == 1 or words[1] in _HELP:
        print(_overview(group))
        return None, []
    if group not in GROUP_DEFAULTS:
        raise _unknown(words[1], members, f"aenv {group}")
    return spellings[GROUP_DEFAULTS[group]], words[1:]


def _unknown(word: str, choices: list[str], prefix: str) -> UsageError:
    import difflib

    close = difflib.get_close_matches(word.lower(), choices, n=1)
    hint = f"did you mean `{prefix} {close[0]}`?" if close else f"`{prefix} --help` lists the commands"
    return UsageError(f"{word!r} is not a command of `{prefix}`", hint=hint)


def _function(verb: Verb) -> Callable[..., object]:
    module, _, name = verb.target.partition(":")
    function: Callable[..., object] = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    return function


def documentation(verb: Verb) -> tuple[list[str], list[str]]:
    """Return the paragraphs of a verb's help, of which the first is its summary, and its examples."""
    lines = (inspect.getdoc(_function(verb)) or "").splitlines()
    prose = "\n".join(line for line in lines if not line.startswith("$ ")).strip()
    paragraphs = [" ".join(paragraph.split()) for paragraph in prose.split("\n\n")]
    return paragraphs, [line[2:] for line in lines if line.startswith("$ ")]


def command_of(verb: Verb) -> "TyperCommand":
    import typer.core
    import typer.main

    paragraphs, examples = documentation(verb)
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(
        help="\n\n".join(paragraphs),
        # \b keeps the lines of a paragraph as they are.
        epilog="\n".join(["\b", "Examples:", *(f"  {line}" for line in examples)]) if examples else None,
        context_settings={
            "help_option_names": list(_HELP),
            "allow_interspersed_args": not verb.runs_command,
            "max_content_width": 100,
        },
    )(_function(verb))
    command = typer.main.get_command(app)
    assert isinstance(command, typer.core.TyperCommand)
    return command


def _run(verb: Verb, arguments: list[str]) -> int:
    import typer

    command = command_of(verb)
    try:
        with command.make_context(f"aenv {verb.name}", arguments) as context:
            return int(command.invoke(context) or 0)
    except typer.Exit as end:
        return end.exit_code
    except typer.Abort:
        raise KeyboardInterrupt from None
    except typer.TyperException as error:
        message = " ".join(error.format_message().split()).rstrip(".")
        raise UsageError(message[:1].lower() + message[1:], hint=f"see `aenv {verb.name} --help`") from None


def _overview(group: str = "") -> str:
    lines = [f"Usage: aenv {group}{' ' if group else ''}COMMAND [ARGUMENTS]"]
    if not group:
        lines += ["", SUMMARY]
    for title, verbs in SECTIONS.items():
        shown = [verb for verb in verbs if not group or verb.name.startswith(f"{group} ")]
        if shown:
            lines += ["", f"{title}:", *(f"  {verb.name:<17}{documentation(verb)[0][0]}" for verb in shown)]
    if not group:
        lines += ["", "Examples:", *(f"  {line}" for line in FIRST_STEPS)]
    return "\n".join([*lines, "", "`aenv COMMAND --help` has the options and more examples."])
