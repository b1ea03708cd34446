"""The `code-interpreter-v1` template: `base`, with a server that E2B's code interpreter SDKs talk to."""

from pathlib import Path

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.runtime.boot.packages import cached, for_architecture
from aenv_cli.runtime.templates import base
from aenv_cli.runtime.templates.bootstrap import bootstrap, layer_of

PORT = 49999
# Carries the sandbox's variables to the server, which runs no code without it.
VARIABLES_HEADER = b"x-aenv-variables"
_FOLDER = "opt/aenv-interpreter"
START_CMD = f"exec /usr/bin/python3 /{_FOLDER}/server.py {PORT}"
READY_CMD = f"grep -q ':{PORT:04X} 0*:0000 0A' /proc/net/tcp && {{ {base.READY_CMD}; }}"

# Without munkres, apt meets a need of matplotlib's with SciPy and a C++ compiler.
_PACKAGES = ("python3-ipython", "python3-matplotlib", "python3-pandas", "python3-munkres")
# Python looks in the user's own folder of packages only if it is there at the start.
_CUSTOMIZE = """
runuser -u user -- env -i HOME=/home/user /usr/bin/python3 -c '
import os, site, matplotlib.font_manager
os.makedirs(site.getusersitepackages())'
"""


def interpreter_layers(architecture: Architecture = HOST) -> list[Path]:
    def make_system(folder: Path) -> None:
        bootstrap(
            folder / "layer.tar", (*base.PACKAGES, *_PACKAGES), base.CUSTOMIZE + _CUSTOMIZE, architecture
        )

    programs = sorted(Path(__file__).with_name("interpreter_guest").glob("*.py"))
    files = {f"{_FOLDER}/{path.name}": path.read_bytes() for path in programs}
    system = cached(for_architecture("templates/interpreter-1", architecture), make_system)
    return [system / "layer.tar", layer_of(files)]
