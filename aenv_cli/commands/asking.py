"""Questions, whose answers may also be piped in, one a line."""

import getpass
import sys

from aenv_cli.errors import InvalidInput


def ask(question: str, *, default: str = "", secret: bool = False) -> str:
    prompt = f"{question} [{default}]: " if default else f"{question}: "
    try:
        if sys.stdin.isatty() and secret:
            answer = getpass.getpass(prompt)
        else:
            if sys.stdin.isatty():
                print(prompt, end="", file=sys.stderr, flush=True)
            answer = sys.stdin.buffer.readline().decode("utf-8-sig").rstrip("\r\n")
    except (EOFError, UnicodeDecodeError):
        answer = ""
    if not (answer or default):
        raise InvalidInput(f"no answer to {question!r}", hint="type it, or pipe it in as a line of UTF-8")
    return answer or default
