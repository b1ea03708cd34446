"""Fuzz one parser with atheris: python -m tests.fuzz TARGET [libFuzzer's arguments]."""

import sys

import atheris

with atheris.instrument_imports(include=["aenv_cli", "e2b_dockerfile_utils"]):
    from tests.fuzz.targets import TARGETS

atheris.Setup(sys.argv[1:], TARGETS[sys.argv[1]].run)
atheris.Fuzz()
