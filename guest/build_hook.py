"""Compile aenv's C: as hatch's build hook, or by hand with `python guest/build_hook.py`."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
FLAGS = ("-mcpu=baseline", "-std=gnu11", "-D_GNU_SOURCE", "-O2", "-s", "-Wall", "-Wextra", "-Werror")
_MACHINES = ("x86_64", "aarch64")
_LIBRARIES = {
    "fuse": "aenv_cli/runtime/storage/fuse",
    "nh": "aenv_cli/runtime/vmm/fingerprints",
    "fence": "aenv_cli/runtime/storage/ublk",
}
# Each artifact's folder of sources, and its own flags.
ARTIFACTS = {
    **{
        f"aenv_cli/bin/aenv-agent-{machine}": ("guest", ("-target", f"{machine}-linux-musl", "-static"))
        for machine in _MACHINES
    },
    **{
        f"aenv_cli/bin/aenv-{name}-{machine}.so": (
            folder,
            ("-target", f"{machine}-linux-gnu.2.28", "-shared", "-fPIC", "-fvisibility=hidden"),
        )
        for name, folder in _LIBRARIES.items()
        for machine in _MACHINES
    },
}


def compile_artifact(artifact: str) -> Path:
    """Build the binary beside its final place and rename it, so that no reader sees half of it."""
    folder, flags = ARTIFACTS[artifact]
    target = ROOT / artifact
    target.parent.mkdir(exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    sources = sorted(path.name for path in (ROOT / folder).glob("*.c"))
    try:
        compiler = [sys.executable, "-m", "ziglang", "cc"]
        subprocess.run([*compiler, *flags, *FLAGS, *sources, "-o", partial], cwd=ROOT / folder, check=True)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return target


if __name__ == "__main__":
    try:
        for name in ARTIFACTS:
            print(compile_artifact(name))
    except subprocess.CalledProcessError:
        sys.exit("cannot compile aenv's C: see the messages above (it needs `pip install ziglang`)")
else:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class CompileHook(BuildHookInterface):  # type: ignore[type-arg]
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            # The wheel keeps its `any` platform tag: it holds the libraries for every kind of host, no
            # client loads one, and none depends on the version of Python.
            for artifact in ARTIFACTS:
                compile_artifact(artifact)
                build_data["artifacts"].append(f"/{artifact}")
