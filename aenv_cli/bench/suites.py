"""The table of suites. Each is a module of this package with `run(rig) -> list[Row]`."""

import importlib

from aenv_cli.bench.report import Row
from aenv_cli.bench.rig import Rig

# Whether each runs when none is named.
SUITES = {
    "starts": True,
    "pauses": True,
    "density": True,
    "commands": True,
    "steps": True,
    "control": False,
    "copies": False,
    "folders": False,
    "episodes": False,
    "docker": False,
    "scale": False,
    "rollouts": False,
    "fio": False,
    "lazy": False,
    "volumes": False,
    "chains": False,
    "snapshots": False,
    "conversion": False,
    "disks": False,
    "cluster": False,
    "peers": False,
    "egress": False,
    "networks": False,
}


def run_suite(name: str, rig: Rig) -> list[Row]:
    rows: list[Row] = importlib.import_module(f"aenv_cli.bench.{name}").run(rig)
    return rows
