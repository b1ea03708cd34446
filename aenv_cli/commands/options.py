"""Arguments and options that several verbs share."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from aenv_cli.commands.output import Format
from aenv_cli.errors import InvalidInput
from aenv_cli.files import read_text


def label_filter_option(things: str) -> object:
    return Option("--label", "-l", metavar="KEY[=VALUE]", help=f"Only {things} with this label.")


def mebibytes(text: str | int) -> int:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *(?:([mgt])(?:i?b)?)?", str(text).strip().lower(), re.ASCII)
    if not match:
        raise BadParameter(f"{text!r} is not a size, such as 512 (in MiB) or 2G")
    return round(float(match[1]) * (1 << 10 * "mgt".index(match[2] or "m")))


# Completion goes by the metavar: see the tables in complete.py.
SandboxArgument = Annotated[
    str, Argument(metavar="SANDBOX", help="A name, an ID, a unique prefix of one, or a label as KEY=VALUE.")
]
SandboxOrLabel = Annotated[
    str, Argument(metavar="SANDBOX", help="One sandbox, or all with a label, as KEY=VALUE.")
]
SandboxArguments = Annotated[
    list[str] | None,
    Argument(metavar="[SANDBOX...]", help="Names, IDs, unique prefixes, or labels as KEY=VALUE."),
]

Output = Annotated[
    Format | None,
    Option(
        "--output", "-o", metavar="table|json", help="A table on a terminal and JSON in a pipe, unless given."
    ),
]
TextOutput = Annotated[Format, Option("--output", "-o", metavar="table|json", help="The format.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only the IDs.")]
Sync = Annotated[bool, Option("--sync", help="Return only once the state would survive a power cut.")]

Env = Annotated[
    list[str] | None,
    Option("--env", "-e", metavar="KEY=VALUE", help="Set a variable; a bare KEY passes yours."),
]
EnvFile = Annotated[
    list[Path] | None, Option("--env-file", metavar="FILE", help="Read variables from lines of KEY=VALUE.")
]
Labels = Annotated[list[str] | None, Option("--label", "-l", metavar="KEY=VALUE", help="Attach a label.")]
LabelFilter = Annotated[list[str] | None, label_filter_option("sandboxes")]
Interactive = Annotated[bool, Option("--interactive", "-i", help="Pass standard input on.")]
Tty = Annotated[bool, Option("--tty", "-t", help="Give the command a terminal.")]
MaxOutput = Annotated[
    int | None,
    Option(metavar="BYTES", min=0, help="Keep only this much of each stream: its head and its tail."),
]
Workdir = Annotated[str, Option("--workdir", "-w", metavar="DIR", help="Run in this folder.")]
User = Annotated[
    str, Option("--user", "-u", metavar="USER", help="Run as NAME or UID, with an optional :GROUP.")
]

Volumes = Annotated[
    list[str] | None,
    Option(
        "--volume",
        "-v",
        metavar="MOUNT",
        help="Mount a volume or a local folder: /PATH=VOLUME, VOLUME:/PATH or ./FOLDER:/PATH, and maybe :ro.",
    ),
]

Name = Annotated[str, Option("--name", metavar="NAME", help="A name to use in place of the ID.")]
Cpus = Annotated[
    int,
    Option("--cpu", "--cpus", "--cpu-count", metavar="N", help="The number of vCPUs."),
]
Memory = Annotated[
    int,
    Option(
        "--mem",
        "--memory",
        "--memory-mb",
        metavar="SIZE",
        parser=mebibytes,
        help="The RAM, in MiB or as 2G.",
    ),
]
DiskSize = Annotated[
    int,
    Option(
        "--disk-size",
        metavar="SIZE",
        parser=mebibytes,
        help="The disk, in MiB or as 100G.",
    ),
]
Init = Annotated[str, Option("--init", metavar="PATH", help="Boot the image's own init, such as /sbin/init.")]
Platform = Annotated[
    str,
    Option(
        "--platform",
        metavar="linux/amd64|linux/arm64",
        help="The one that is not the host's runs by emulation.",
    ),
]
StartCommand = Annotated[str, Option(metavar="COMMAND", help="Leave this running in the template.")]
ReadyCommand = Annotated[str, Option(metavar="COMMAND", help="Wait until this exits with 0.")]
Probe = Annotated[
    int, Option(metavar="PORT", min=0, max=65535, show_default=False, help="Wait until this port is open.")
]
ReadyTimeout = Annotated[int, Option(metavar="SECONDS", min=1, help="How long to wait until it is ready.")]
InBackground = Annotated[
    bool, Option("--detach", "-d", help="Print the build's ID at once, and go on in the background.")
]


def variables(pairs: Iterable[str] | None, files: Iterable[Path] | None) -> dict[str, str]:
    """As in Docker, a value is all that follows the `=`, quotes included."""
    entries = [
        (f"{path}: line {number}", line.lstrip())
        for path in files or ()
        for number, line in enumerate(read_text(path).split("\n"), 1)
        if line.strip() and not line.lstrip().startswith("#")
    ]
    env = {}
    for where, entry in [*entries, *(("--env", pair) for pair in pairs or ())]:
        key, equals, value = entry.partition("=")
        key = key.removeprefix("export ").strip()
        if not re.fullmatch(r"[^\s\0]+", key):
            raise InvalidInput(f"{where}: {key[:80]!r} cannot name a variable", hint="write KEY=VALUE")
        if equals or key in os.environ:
            env[key] = value if equals else os.environ[key]
    return env


def json_object(text: str | None, flag: str) -> dict[str, object] | None:
    if text is None:
        return None
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise BadParameter(f"{flag} takes a JSON object, not {text[:80]!r}")


def label_filter(texts: Iterable[str] | None) -> dict[str, str | None]:
    parts = [text.partition("=") for text in texts or ()]
    if not all(key for key, _, _ in parts):
        raise BadParameter("a label needs a key, as in task=42")
    return {key: value if equals else None for key, equals, value in parts}


def labels_of(texts: Iterable[str] | None) -> dict[str, str]:
    return {key: value or "" for key, value in label_filter(texts).items()}


def label_text(labels: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" if value else key for key, value in labels.items())
