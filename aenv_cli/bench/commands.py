"""What aenv adds to a command."""

import os
import subprocess
import sys
from collections import defaultdict

from aenv_cli.bench.bare import bare_vmm
from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import TEMPLATE, Rig


def run(rig: Rig) -> list[Row]:
    times: defaultdict[str, list[float]] = defaultdict(list)
    with rig.node() as node, node.start(TEMPLATE) as sandbox, bare_vmm(rig, node) as bare:
        guest = bare.wait(bare.restore())
        for _ in rig.rounds(200):
            with timed(times["api"]):
                sandbox.exec(["true"], check=True)
            with timed(times["agent"]):
                bare.wait(guest.run("true"))
        env = {**os.environ, "AENV_HOME": str(node.home.root)}
        programs = {
            "cli": ["-m", "aenv_cli", "exec", sandbox.id, "true"],
            "python": ["-c", "import typer, httpx"],
        }
        for _ in rig.rounds(20):
            for name, arguments in programs.items():
                with timed(times[name]):
                    subprocess.run(
                        [sys.executable, *arguments], env=env, stdin=subprocess.DEVNULL, check=True
                    )
    return [
        Row("A command's round trip", "ms", times["api"], "the agent directly", times["agent"], at_most=1.5),
        Row(
            "`aenv exec ID true`",
            "ms",
            times["cli"],
            "importing typer and httpx",
            times["python"],
            at_most=1.4,
        ),
    ]
