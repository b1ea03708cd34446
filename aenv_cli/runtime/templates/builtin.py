"""Templates that need no registry: they are made on first use from the distribution's packages."""

import io
import tarfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.registry.manifest import ImageConfig
from aenv_cli.runtime.boot.packages import apt_options, cached, for_architecture, run_tool, unpack_packages
from aenv_cli.runtime.templates import base, interpreter


@dataclass(frozen=True)
class Builtin:
    # Tar files, lowest first.
    layers: list[Path]
    config: ImageConfig
    start_cmd: str = ""
    ready_cmd: str = ""


class MakeBuiltin(Protocol):
    def __call__(self, architecture: Architecture = HOST) -> Builtin: ...


_TINY_HINT = "run `sudo apt-get update`; the tiny template is made from the busybox-static package"
_TINY_FOLDERS = {
    **dict.fromkeys(("bin", "dev", "etc", "home", "proc", "run", "sys", "usr", "usr/bin", "var"), 0o755),
    "root": 0o700,
    "tmp": 0o1777,
    "var/tmp": 0o1777,
}
_TINY_FILES = {
    "etc/passwd": b"root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "etc/group": b"root:x:0:\nnogroup:x:65534:\n",
}
# Debian's static busybox leaves it out, and it is how most people start something in the background.
_NOHUP = b'#!/bin/sh\ntrap "" HUP\nexec "$@"\n'


def _fetch_busybox(folder: Path, architecture: Architecture) -> Path:
    with apt_options(architecture, hint=_TINY_HINT) as options:
        unpack_packages(["busybox-static"], folder, hint=_TINY_HINT, options=options)
    return next(folder.rglob("bin/busybox"))


def _make_tiny(architecture: Architecture, folder: Path) -> None:
    # Only the host's own build can be asked for its applets. Both have the same configuration.
    builds = {one: _fetch_busybox(folder / one, one) for one in {HOST, architecture}}
    busybox = builds[architecture]
    applets = set(run_tool([str(builds[HOST]), "--list"], hint=_TINY_HINT).split()) - {"busybox"}
    links = {f"bin/{applet}": "busybox" for applet in sorted(applets)} | {"usr/bin/env": "/bin/busybox"}

    with tarfile.open(folder / "layer.tar", "w") as archive:

        def add(name: str, kind: bytes, mode: int, data: bytes = b"", target: str = "") -> None:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.size, entry.linkname = kind, mode, len(data), target
            entry.mtime = int(busybox.stat().st_mtime)
            archive.addfile(entry, io.BytesIO(data))

        for name, mode in _TINY_FOLDERS.items():
            add(name, tarfile.DIRTYPE, mode)
        for name, data in _TINY_FILES.items():
            add(name, tarfile.REGTYPE, 0o644, data)
        add("bin/busybox", tarfile.REGTYPE, 0o755, busybox.read_bytes())
        if "nohup" not in applets:
            add("bin/nohup", tarfile.REGTYPE, 0o755, _NOHUP)
        for name, target in links.items():
            add(name, tarfile.SYMTYPE, 0o777, target=target)


def _tiny(architecture: Architecture = HOST) -> Builtin:
    folder = cached(for_architecture("templates/tiny-2", architecture), partial(_make_tiny, architecture))
    return Builtin([folder / "layer.tar"], ImageConfig(cmd=("/bin/sh",)))


def _base(architecture: Architecture = HOST) -> Builtin:
    return Builtin([base.base_layer(architecture)], base.CONFIG, ready_cmd=base.READY_CMD)


def _interpreter(architecture: Architecture = HOST) -> Builtin:
    layers = interpreter.interpreter_layers(architecture)
    return Builtin(layers, base.CONFIG, interpreter.START_CMD, interpreter.READY_CMD)


BUILTINS: dict[str, MakeBuiltin] = {
    "tiny": _tiny,
    "base": _base,
    "code-interpreter-v1": _interpreter,
}
