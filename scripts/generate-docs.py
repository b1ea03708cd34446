#!/usr/bin/env python3
"""Write man/ and the reference in docs/cli.md from the commands. With --check, only tell what is stale."""

import re
import sys
from pathlib import Path

from aenv_cli import __version__
from aenv_cli.commands.manual import FIRST_STEPS, SUMMARY, page_of, summary_of
from aenv_cli.commands.verbs import SECTIONS, VERBS, Verb

CHECKOUT = Path(__file__).resolve().parents[1]
MARK = "<!-- The rest of this page is written by scripts/generate-docs.py. -->\n"
ENVIRONMENT = [
    ("AENV_HOME", "The folder that holds all state and config.toml. By default, the XDG folders."),
    ("AENV_URL, AENV_API_KEY", "A remote server to use in place of this host's node."),
    ("AENV_REGISTRY_MIRROR", "Asked in place of Docker Hub."),
    ("AWS_*", "The credentials, region and endpoint for s3:// stores."),
    ("NO_COLOR", "Switches colour off."),
]
EXIT_STATUS = (
    "0 on success, 1 on failure and 2 on wrong usage. `exec` and `run` exit with the command's status, "
    "126 or 127 where it cannot run, and 125 where aenv itself failed."
)


def escape(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    return rf"\&{text}" if text.startswith(".") else text


def prose(text: str) -> str:
    return re.sub(r"`(.+?)`", r"\\fB\1\\fR", escape(text))


def title_of(verb: Verb) -> str:
    return f"aenv-{verb.name.replace(' ', '-')}"


def definitions(heading: str, rows: list[tuple[str, str]]) -> list[str]:
    items = [line for term, text in rows for line in (".TP", rf"\fB{escape(term)}\fR", prose(text))]
    return [heading, *items] if rows else []


def man_page(title: str, summary: str, usage: str, body: list[str], examples: list[str]) -> str:
    lines = [
        f'.TH {escape(title.upper())} 1 "" "aenv {__version__}" "aenv manual"',
        ".nh",
        ".ad l",
        ".SH NAME",
        rf"{escape(title)} \- {escape(summary[0].lower() + summary[1:].rstrip('.'))}",
        ".SH SYNOPSIS",
        escape(usage),
        *body,
        *([".SH EXAMPLES", ".nf", *map(escape, examples), ".fi"] if examples else []),
        *([".SH SEE ALSO", ".BR aenv (1)"] if title != "aenv" else []),
    ]
    return "\n".join(lines) + "\n"


def verb_page(verb: Verb) -> str:
    page = page_of(verb)
    body = [
        ".SH DESCRIPTION",
        "\n.PP\n".join(map(prose, page.paragraphs)),
        *definitions(".SH ARGUMENTS", page.arguments),
        *definitions(".SH OPTIONS", page.options),
    ]
    return man_page(title_of(verb), page.paragraphs[0], page.usage, body, page.examples)


def main_page() -> str:
    body = [".SH COMMANDS"]
    for section, verbs in SECTIONS.items():
        body += definitions(f".SS {section}", [(f"{title_of(verb)}(1)", summary_of(verb)) for verb in verbs])
    body += [*definitions(".SH ENVIRONMENT", ENVIRONMENT), ".SH EXIT STATUS", prose(EXIT_STATUS)]
    return man_page("aenv", SUMMARY, "aenv COMMAND [ARGUMENTS]", body, FIRST_STEPS)


def reference() -> str:
    parts = []
    for section, verbs in SECTIONS.items():
        parts.append(f"## Reference: {section.lower()}")
        for page in map(page_of, verbs):
            parts += [f"### `{page.usage}`", *page.paragraphs]
            rows = [f"| `{term.replace('|', chr(92) + '|')}` | {text} |" for term, text in page.options]
            parts += ["\n".join(["| Option | Meaning |", "|---|---|", *rows])] if rows else []
            parts += ["\n".join(["```sh", *page.examples, "```"])] if page.examples else []
    return "\n" + "\n\n".join(parts) + "\n"


def main() -> int:
    manual, guide = CHECKOUT / "man", CHECKOUT / "docs/cli.md"
    wanted = {manual / f"{title_of(verb)}.1": verb_page(verb) for verb in VERBS}
    wanted[manual / "aenv.1"] = main_page()
    wanted[guide] = guide.read_text().partition(MARK)[0] + MARK + reference()
    stale = [path for path, text in wanted.items() if not path.exists() or path.read_text() != text]
    stale += [path for path in manual.glob("*.1") if path not in wanted]
    if "--check" in sys.argv[1:]:
        for path in stale:
            print(f"{path.relative_to(CHECKOUT)} is stale: run scripts/generate-docs.py", file=sys.stderr)
        return 1 if stale else 0
    for path in stale:
        if path in wanted:
            path.write_text(wanted[path])
        else:
            path.unlink()
    return 0


if __name__ == "__main__":
    sys.exit(main())
