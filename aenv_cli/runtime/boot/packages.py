"""Debian and Ubuntu packages, downloaded and unpacked but never installed."""

import fcntl
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.config import download_cache
from aenv_cli.errors import MissingDependency
from aenv_cli.runtime.boot import archives

_TOOL_TIMEOUT = 900


def at_hand(name: str) -> Path | None:
    """Find a download that was installed with aenv for all users, or that this user has cached."""
    folders = (Path(sys.prefix, "share/aenv", name), download_cache() / name)
    return next((folder for folder in folders if folder.exists()), None)


def for_architecture(name: str, architecture: Architecture) -> str:
    """Name the download cache's folder for what differs between architectures."""
    return name if architecture == HOST else f"{name}-{architecture}"


def cached(name: str, make: Callable[[Path], None]) -> Path:
    """Return a folder of the download cache. If it is absent `make` fills it, once among all processes."""
    folder = download_cache() / name
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_name(f".{folder.name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = folder.with_name(f".{folder.name}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                make(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def run_tool(argv: Sequence[str], *, hint: str, cwd: Path | None = None, seconds: int = _TOOL_TIMEOUT) -> str:
    try:
        done = subprocess.run(
            argv, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=seconds
        )
    except FileNotFoundError:
        raise MissingDependency(f"{argv[0]} is not installed", hint=hint) from None
    except subprocess.TimeoutExpired:
        raise MissingDependency(f"{argv[0]} did not finish in {seconds} s", hint=hint) from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if line.startswith("E:")), lines[-1])
        raise MissingDependency(f"{argv[0]} failed: {cause}", hint=hint)
    return done.stdout


def find_archives(architecture: Architecture, *, hint: str) -> tuple[str, archives.Archives]:
    """Return the host's release, and where its packages for an architecture are."""
    if not (suite := archives.host_suite()):
        raise MissingDependency(
            "this needs Debian's or Ubuntu's packages, and the host runs neither", hint=hint
        )
    return suite, archives.distribution_archives(run_tool(archives.LISTING, hint=hint), suite, architecture)


@contextmanager
def apt_options(architecture: Architecture, *, hint: str) -> Iterator[list[str]]:
    """Yield what makes apt see an architecture's packages. The host's own lists stay as they are."""
    if architecture == HOST:
        yield []
        return
    keyring, lines = find_archives(architecture, hint=hint)[1]
    with tempfile.TemporaryDirectory(prefix="aenv-apt-") as state:
        Path(state, "lists/partial").mkdir(parents=True)
        marked = f"deb [signed-by={keyring} target=Packages]"
        Path(state, "sources.list").write_text("".join(f"{marked}{line[3:]}\n" for line in lines))
        settings = (
            *(f"APT::Architecture={architecture}", f"APT::Architectures={architecture}"),
            *(f"Dir::State::Lists={state}/lists", "Dir::State::status=/dev/null", f"Dir::Cache={state}"),
            *(f"Dir::Etc::SourceList={state}/sources.list", "Dir::Etc::SourceParts=-"),
        )
        options = [f"--option={setting}" for setting in settings]
        run_tool(["apt-get", *options, "--error-on=any", "update"], hint=hint)
        yield options


def unpack_packages(names: Sequence[str], folder: Path, *, hint: str, options: Sequence[str] = ()) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as downloads:
        run_tool(["apt-get", *options, "download", *names], cwd=Path(downloads), hint=hint)
        for package in Path(downloads).glob("*.deb"):
            run_tool(["dpkg-deb", "--extract", str(package), str(folder)], hint=hint)
    # An installation's users share these, and Ubuntu's packages let only root read the kernel.
    run_tool(["chmod", "-R", "a+rX", str(folder)], hint=hint)
