"""Built-in templates and guest kernels that are booted once, for all the homes that want them.

A boot takes seconds of CPU time under emulation, and a copy takes milliseconds.
"""

import asyncio
import hashlib
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

import aenv_cli
from aenv_cli.architectures import HOST, Architecture, default_architecture
from aenv_cli.config import Home, Settings
from aenv_cli.runtime.boot import find_kernel, prepare_boot_image
from aenv_cli.runtime.boot.packages import cached
from aenv_cli.runtime.vmm import choose_vmm
from aenv_cli.runtime.vmm.choice import find_emulator
from aenv_cli.runtime.vmm.host import boot_id
from tests.support import kernels
from tests.support.fork_servers import SITE

_PACKAGE = Path(aenv_cli.__file__).parent
_SOURCES = ("bin/*", "config.py", "overlaybd/**/*.py", "registry/**/*.py", "runtime/**/*.py")
# The settings that a template depends on. No other reaches the node that boots it.
_SETTINGS = (
    *("vmm", "accelerator", "firecracker", "kernel", "pvm_firecracker", "pvm_kernel"),
    *("cpu_template", "cpu_model", "cpus", "memory_mb", "disk_mb", "platform", "foreign_kernel"),
)
_UNUSED_SECONDS = 3600


def seed_home(root: Path, template: str, env: Mapping[str, str] | None = None) -> None:
    """Leave a new home as `aenv pull TEMPLATE` would, with `env` added to this process's environment."""
    home = Home.at(root)
    settings = Settings.load(home, {**os.environ, **(env or {})})
    variables = {f"AENV_{name.upper()}": str(getattr(settings, name)) for name in _SETTINGS}
    seed = _made_once(
        (template, variables),
        settings,
        lambda folder: _pull(folder, template, variables | quick_boots(variables)),
    )
    home.create()
    # Not hard links, since tests damage layers.
    subprocess.run(["cp", "-a", seed / "catalog.db", seed / "layers", home.root], check=True)


def quick_boots(env: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return what to add to a node's `env` so that it restores a booted kernel, as kernels.py explains."""
    settings = Settings.load(Home.at(Path(os.devnull)), {**os.environ, **(env or {})})
    if (architecture := default_architecture(settings.platform)) == HOST:
        choice = _wait_for(choose_vmm(settings))
        vmm, kernel = choice.vmm, choice.kernel
    else:
        vmm, kernel = find_emulator(settings, architecture), settings.foreign_kernel
    if vmm.platform.accelerator != "emulation":
        return {}
    image = prepare_boot_image(find_kernel(kernel, architecture), vmm.transport)
    shape = (vmm, image, settings.memory_mb, [(settings.disk_mb << 20, False)])
    saved = _made_once(
        (vmm.platform, *shape[1:]),
        settings,
        lambda folder: _wait_for(kernels.save_kernel(folder, *shape)),
    )
    return {kernels.VARIABLE: str(saved)}


def _wait_for(coroutine):
    """The caller's own thread may be running an event loop."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


def _made_once(what: tuple, settings: Settings, make: Callable[[Path], None]) -> Path:
    """The key changes with the sources, the agent, the kernel, the VMM and each boot of the host."""
    facts = (what, boot_id(), _digest_of_sources(), _programs(settings))
    folder = cached(f"tests/seeds/{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}", make)
    folder.touch()
    for other in folder.parent.glob("[!.]*"):
        with suppress(OSError):  # Another worker has taken it, or it lies in an overlay's lower layer.
            if time.time() - other.stat().st_mtime > _UNUSED_SECONDS:
                shutil.rmtree(other.rename(other.with_name(f".{other.name}.old")))
    return folder


@cache
def _digest_of_sources() -> str:
    sources = sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern))
    return hashlib.sha256(
        b"".join(Path(one).read_bytes() for one in (__file__, kernels.__file__, *sources))
    ).hexdigest()


def _programs(settings: Settings) -> list[tuple[str, int]]:
    emulators = (one.traits.qemu.program for one in Architecture)
    names = (*emulators, "firecracker", settings.firecracker, settings.pvm_firecracker)
    paths = [find_kernel(settings.kernel).image, *filter(None, map(shutil.which, names))]
    return [(str(path), os.stat(path).st_mtime_ns) for path in paths]


def _pull(folder: Path, template: str, variables: dict[str, str]) -> None:
    env = {name: value for name, value in os.environ.items() if not name.startswith("AENV_")}
    env |= {**variables, "AENV_HOME": str(folder), "AENV_NETWORK": "none"}
    env["PYTHONPATH"] = os.pathsep.join(map(str, (_PACKAGE.parent, SITE)))
    aenv = [sys.executable, "-m", "aenv_cli"]
    try:
        done = subprocess.run([*aenv, "pull", template], env=env, capture_output=True, text=True)
    finally:
        subprocess.run([*aenv, "daemon", "stop"], env=env, capture_output=True, check=True)
    assert done.returncode == 0, done.stderr
    with closing(sqlite3.connect(Home.at(folder).catalog)) as catalog, catalog:
        catalog.execute("DELETE FROM meta WHERE key = 'node_id'")
