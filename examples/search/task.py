"""A bug-fixing task, and a script that stands in for a model's proposals.

`project/latest.awk` has three bugs, which four of the six tests in `project/test.sh` show. It needs only
BusyBox, so it runs in the built-in template, with no registry.
"""

from pathlib import Path
from typing import NamedTuple

from aenv_cli.client import Completed

TEMPLATE = "tiny"
PROJECT = Path(__file__).with_name("project")
WORKDIR = "/project"
SOURCE = f"{WORKDIR}/latest.awk"
# What every attempt has done before its first edit: build the project, and see the tests fail.
PREFIX = "sh build.sh && ! sh test.sh"
TEST = "sh test.sh"
TEST_COUNT = 6


class Edit(NamedTuple):
    idea: str
    old: str
    new: str

    def apply(self, source: str) -> str:
        return source.replace(self.old, self.new)


_ORDER = 'return a[i] "" < b[i] "" ? -1 : 1'
_PRERELEASE = 'return a["pre"] < b["pre"] ? -1 : 1'
_CLEANING = 'sub(/^v/, "", version)'

# For each step, what the policy proposes. One proposal of each is right.
PROPOSALS = [
    [
        Edit("flip the order", _ORDER, 'return a[i] "" > b[i] "" ? -1 : 1'),
        Edit("compare as numbers", _ORDER, "return a[i] + 0 < b[i] + 0 ? -1 : 1"),
    ],
    [
        Edit("ignore pre-releases", _PRERELEASE, "return 0"),
        Edit(
            "rank a release highest",
            _PRERELEASE,
            'return b["pre"] == "" || (a["pre"] != "" && a["pre"] < b["pre"]) ? -1 : 1',
        ),
    ],
    [
        Edit("drop all letters", _CLEANING, 'gsub(/[a-z]/, "", version)'),
        Edit("drop build metadata", _CLEANING, r'gsub(/^v|\+.*/, "", version)'),
    ],
]


def passed(tests: Completed) -> int:
    return sum(line.startswith("ok ") for line in tests.text.splitlines())
