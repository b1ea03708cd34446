"""Small programs for guests, which show whether memory and disk survived."""

import time

from aenv_cli.client import Sandbox

# The count lives in the shell's memory alone.
_COUNTER = "exec 3<>/run/ask; n=0; while read _ <&3; do n=$((n + 1)); echo $n >/run/tell; done"


def sh(sandbox: Sandbox, script: str, **options) -> str:
    return sandbox.exec(script, check=True, **options).text.strip()


def start_counter(sandbox: Sandbox) -> None:
    sh(sandbox, f"mkfifo /run/ask /run/tell; ({_COUNTER}) </dev/null >/dev/null 2>&1 &")


def count(sandbox: Sandbox) -> int:
    return int(sh(sandbox, "echo >/run/ask; read n </run/tell; echo $n"))


def fill(sandbox: Sandbox, path: str, megabytes: int) -> None:
    """Write data that is not zeros. One random megabyte is repeated: emulated guests make them slowly."""
    sh(
        sandbox,
        f"head -c 1048576 /dev/urandom >/run/seed; cat $(yes /run/seed | head -n {megabytes}) >{path}",
    )


def eventually(condition, seconds: float = 120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.1)
    return result
