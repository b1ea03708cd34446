"""A scratch home with a real node, driven through the real command line and the Python API."""

import os
import select
import signal
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from aenv_cli.client import Client
from aenv_cli.client.daemon import has_leftovers, node_status, stop_node
from aenv_cli.config import Home
from tests.support.fork_servers import FORKED_CLI, ForkedCli
from tests.support.seeds import quick_boots, seed_home

AENV = [sys.executable, "-m", "aenv_cli"]
CHECKOUT = Path(__file__).parents[2]
SMALL = {"AENV_MEMORY_MB": "256"}
# The environment of a node whose machines cost next to nothing. Its commands are in stand_in/guest/shell.py.
STAND_IN = {"AENV_VMM": "stand-in"}


def kill_and_wait(pid: int) -> None:
    pidfd = os.pidfd_open(pid)
    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
    select.select([pidfd], [], [], 60)
    os.close(pidfd)


@dataclass(frozen=True)
class Served:
    url: str
    api_key: str
    process: subprocess.Popen

    @property
    def e2b_env(self) -> dict[str, str]:
        urls = dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), self.url)
        return {**urls, "E2B_API_KEY": self.api_key}

    @property
    def aenv_env(self) -> dict[str, str]:
        return {"AENV_URL": self.url, "AENV_API_KEY": self.api_key}


class ScratchNode:
    """`env` is added to this process's environment for the command line, and so for the node."""

    def __init__(self, root: Path, env: Mapping[str, str] | None = None) -> None:
        self.home = Home.at(root)
        self.env = {"AENV_HOME": str(self.home.root), **(env or {})}
        self._resources = ExitStack()
        self._client: Client | None = None
        self.command = AENV

    def use(self, command: list[str]) -> None:
        """Run another installation's command line from now on, or ours again."""
        self.command = command

    def environ(self, extra: Mapping[str, str] | None = None) -> dict[str, str]:
        search = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
        search = search if self.command is AENV else ""
        return {"AENV_NETWORK": "none", **os.environ, "PYTHONPATH": search, **self.env, **(extra or {})}

    def aenv(self, *args, input=None, check=True, env=None, cwd=None, text=None, timeout=240):
        """Run the command line. Its output is text, unless `input` is bytes or `text` is False."""
        text = not isinstance(input, bytes) if text is None else text
        stdin = {"stdin": subprocess.DEVNULL} if input is None else {"input": input}
        done = subprocess.run(
            [*self.command, *map(str, args)],
            capture_output=True,
            text=text,
            env=self.environ(env) | FORKED_CLI,
            cwd=cwd,
            timeout=timeout,
            **stdin,
        )
        assert not check or done.returncode == 0, (
            f"aenv {args} exited with {done.returncode}: {done.stderr}\n{self.log()[-3000:]}"
        )
        return done

    def out(self, *args, **options) -> str:
        """Return the output of a command line that must succeed, without the space around it."""
        return self.aenv(*args, **options).stdout.strip()

    def popen(self, *args, env=None, forked=False, **options) -> subprocess.Popen:
        """Start the command line. It is killed at teardown if it still runs."""
        options.setdefault("stdin", subprocess.DEVNULL)
        process = (ForkedCli if forked else subprocess.Popen)(
            [*self.command, *map(str, args)], env=self.environ(env), **options
        )
        self._resources.enter_context(process)
        self._resources.callback(process.kill)
        return process

    @property
    def client(self) -> Client:
        """The node is started through the command line, so that it gets `env`."""
        if not self.pid:
            self.aenv("ls", env={"AENV_URL": ""})
        if self._client is None:
            self._client = self._resources.enter_context(Client("", home=self.home.root))
        return self._client

    @property
    def pid(self) -> int | None:
        return (node_status(self.home) or {}).get("pid")

    def machine_pid(self, sandbox_id: str) -> int:
        with closing(sqlite3.connect(self.home.catalog)) as catalog:
            query = "SELECT json_extract(record, '$.machine.pid') FROM sandboxes WHERE id = ?"
            return catalog.execute(query, (sandbox_id,)).fetchone()[0]

    def kill(self) -> None:
        """Kill the node alone, and return once it has let go of its socket."""
        kill_and_wait(self.pid)

    def log(self) -> str:
        logs = sorted(self.home.logs.glob("*.log"))
        return "".join(f"== {path.name}\n{path.read_text(errors='replace')}" for path in logs)

    def serve(self, *args, env=None, forked=True) -> Served:
        """Run `aenv serve` on a free loopback port, until teardown. `ForkedCli` explains `forked`."""
        self.home.create()
        with open(self.home.logs / "serve.log", "ab") as log:
            listen = () if "--listen" in args else ("--listen", "127.0.0.1:0")
            process = self.popen(
                "serve", *listen, *args, env=env, forked=forked, stdout=subprocess.PIPE, stderr=log, text=True
            )
        line = process.stdout.readline() if select.select([process.stdout], [], [], 120)[0] else ""
        assert line.startswith("export E2B_API_URL="), self.log()
        key = self.environ(env).get("AENV_API_KEY") or (self.home.root / "api_key").read_text().strip()
        return Served(line.strip().partition("=")[2].strip("'"), key, process)

    def processes(self) -> list[psutil.Process]:
        """The live processes that work in this home, name it as an argument, or are its node."""
        root, found = str(self.home.root), []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                # psutil would take ten times as long over the many that are not ours.
                with open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:
                    words = os.fsdecode(file.read())
                with suppress(OSError):
                    words += f"\0{os.readlink(f'/proc/{pid}/cwd')}"
                is_node = (
                    "\0aenv_cli.server\0" in words and psutil.Process(pid).environ().get("AENV_HOME") == root
                )
                if is_node or f"{root}/run" in words:
                    process = psutil.Process(pid)
                    process.info = process.as_dict(["cmdline", "cwd", "status"])
                    if process.info["status"] != psutil.STATUS_ZOMBIE:
                        found.append(process)
        return found

    def machines(self) -> list[str]:
        """The names of the machines that have a folder: those of sandboxes, and spare ones."""
        return [path.name for path in self.home.run.glob("machines/*")]

    def mounts(self) -> list[str]:
        points = [one.mountpoint for one in psutil.disk_partitions(all=True)]
        return [point for point in points if point.startswith(f"{self.home.root}/")]

    def close(self) -> None:
        with self._resources:
            try:
                if self.pid or has_leftovers(self.home):
                    client = self.client
                    for info in client.sandboxes():
                        with client.sandbox(info.id):
                            pass
            finally:
                stop_node(self.home)
        deadline = time.monotonic() + 5
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not left, f"processes were left behind: {[one.info['cmdline'] for one in left]}"
        assert not self.mounts(), f"mounts were left behind: {self.mounts()}"


@contextmanager
def scratch_node(
    root: Path, env: Mapping[str, str] | None = None, *, template: str = ""
) -> Iterator[ScratchNode]:
    """The home begins with the built-in `template`, which costs no boot, and then gets `quick_boots`.

    At the end the sandboxes are removed and the node is stopped, and no process or mount may be left.
    """
    if template:
        seed_home(root, template, env)
        env = {**quick_boots(env), **(env or {})}
    node = ScratchNode(root, env)
    try:
        yield node
    finally:
        node.close()
