"""Compile the guest agent: as hatch's build hook, or by hand with `python guest/build_hook.py`."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).resolve().parent
ARTIFACT = "aenv_cli/bin/aenv-agent"
FLAGS = (
    *("-target", "x86_64-linux-musl", "-mcpu=baseline", "-static", "-std=gnu11", "-D_GNU_SOURCE"),
    *("-O2", "-s", "-Wall", "-Wextra", "-Werror"),
)


def compile_agent() -> Path:
    """Build the binary beside its final place and rename it, so that no reader sees half of it."""
    target = SOURCES.parent / ARTIFACT
    target.parent.mkdir(exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
    sources = sorted(path.name for path in SOURCES.glob("*.c"))
    try:
        compiler = [sys.executable, "-m", "ziglang", "cc"]
        subprocess.run([*compiler, *FLAGS, *sources, "-o", partial], cwd=SOURCES, check=True)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return target


if __name__ == "__main__":
    try:
        print(compile_agent())
    except subprocess.CalledProcessError:
        sys.exit("cannot compile the guest agent: see the messages above (it needs `pip install ziglang`)")
else:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class AgentBuildHook(BuildHookInterface):  # type: ignore[type-arg]
        def initialize(self, version: str, build_data: dict[str, Any]) -> None:
            # The agent runs in guests, never on the host, so the wheel keeps its `any` platform tag.
            compile_agent()
            build_data["artifacts"].append(f"/{ARTIFACT}")
