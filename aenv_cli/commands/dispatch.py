"""From the arguments to a verb, and from its failure to one line and an exit code."""

import io
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import typer
from typer.core import TyperCommand

from aenv_cli import __version__
from aenv_cli.commands.manual import HELP_OPTIONS, command_of, options_of, overview
from aenv_cli.commands.output import complain, warn
from aenv_cli.commands.verbs import GROUP_ALIASES, GROUP_DEFAULTS, SPELLINGS, Verb
from aenv_cli.errors import AenvError
from aenv_cli.imports import collector_paused, skip_http2, skip_httpx_command_line

WRONG_USAGE = 2
# For the verbs whose other exit codes are a guest's command's.
OWN_FAILURE = 125


class UsageError(AenvError):
    pass


class Terminated(BaseException):
    """Unwinds the stack, as KeyboardInterrupt does, before we die of another signal."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)


def main() -> NoReturn:
    skip_httpx_command_line()
    skip_http2()
    verb = None
    try:
        _prepare_streams()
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
        status = OWN_FAILURE if verb and (verb.runs_command or verb.gives_status) else failed
        with suppress(OSError):
            sys.stdout.flush()
    # Nothing is left to flush, and a thread may still be waiting for input.
    os._exit(status)


def _prepare_streams() -> None:
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:  # It was closed, and a socket would get its number.
            os.dup2(os.open(os.devnull, os.O_RDWR), fd)
            setattr(sys, name, os.fdopen(fd, "w" if fd else "r"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _explain(error: OSError) -> AenvError:
    where = f"{os.fsdecode(error.filename)}: " if isinstance(error.filename, str | bytes) else ""
    return AenvError(f"{where}{error.strerror or error}")


def _die_of(number: signal.Signals) -> NoReturn:
    """A shell's loop stops at Ctrl-C only if its child really dies of the signal."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)


def _choose(words: list[str]) -> tuple[Verb | None, list[str]]:
    """Return the verb and its arguments, or no verb where there was only something to print."""
    if words[:1] == ["__complete"]:
        from aenv_cli.commands.complete import complete

        complete(words[1:])
        return None, []
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    if not words or words[0] in HELP_OPTIONS:
        print(overview())
        return None, []
    if words[0] in ("--version", "-V", "version"):
        print(f"aenv {__version__}")
        return None, []
    words = [GROUP_ALIASES.get(words[0], words[0]), *words[1:]]
    for count in (2, 1):
        if verb := SPELLINGS.get(" ".join(words[:count])):
            return verb, words[count:]
    group = words[0]
    members = [name.split()[1] for name in SPELLINGS if name.startswith(f"{group} ")]
    if not members:
        raise _unknown(group, [name.split()[0] for name in SPELLINGS], "aenv")
    if len(words) == 1 or words[1] in HELP_OPTIONS:
        print(overview(group))
        return None, []
    if group not in GROUP_DEFAULTS:
        raise _unknown(words[1], members, f"aenv {group}")
    return SPELLINGS[GROUP_DEFAULTS[group]], words[1:]


def _unknown(word: str, choices: list[str], prefix: str) -> UsageError:
    import difflib

    swapped = [choice for choice in choices if sorted(choice) == sorted(word.lower())]
    close = swapped or difflib.get_close_matches(word.lower(), choices, n=1)
    hint = f"did you mean `{prefix} {close[0]}`?" if close else f"`{prefix} --help` lists the commands"
    return UsageError(f"{word!r} is not a command of `{prefix}`", hint=hint)


def _fence_guest_command(command: TyperCommand, words: list[str]) -> list[str]:
    """Options may stand before or after the sandbox, and all from the guest's program on is the guest's."""
    takes_value = {name for name, option in options_of(command).items() if not option.is_flag}
    is_value, has_target = False, False
    for index, word in enumerate(words):
        if is_value:
            is_value = False
        elif word == "--":
            break
        elif word.startswith("--"):
            is_value = word in takes_value
        elif word.startswith("-"):  # In a cluster such as -itw, the first that takes a value takes the rest.
            takers = [at for at, letter in enumerate(word) if f"-{letter}" in takes_value]
            is_value = takers[:1] == [len(word) - 1]
        elif has_target:
            return [*words[:index], "--", *words[index:]]
        else:
            has_target = True
    return words


def _warn_of_older_node(verb: Verb) -> None:
    from aenv_cli.client.daemon import older_node
    from aenv_cli.config import Home

    if verb.name not in ("daemon restart", "daemon stop", "serve") and (old := older_node(Home.from_env())):
        warn([f"the node still runs aenv {old}, not {__version__}: `aenv daemon restart` replaces it"])


def _run(verb: Verb, arguments: list[str]) -> int:
    with collector_paused():
        command = command_of(verb)
    if verb.runs_command:
        arguments = _fence_guest_command(command, arguments)
    try:
        with command.make_context(f"aenv {verb.name}", arguments) as context:
            _warn_of_older_node(verb)
            return int(command.invoke(context) or 0)
    except typer.Exit as end:
        return end.exit_code
    except typer.Abort:
        raise KeyboardInterrupt from None
    except typer.TyperException as error:
        message = " ".join(error.format_message().split()).rstrip(".").removeprefix("Invalid value: ")
        raise UsageError(message[:1].lower() + message[1:], hint=f"see `aenv {verb.name} --help`") from None
