"""Templates that need no registry: they are made on first use from the distribution's packages."""

import io
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from aenv_cli.registry.manifest import ImageConfig
from aenv_cli.runtime.boot.packages import cached, run_tool, unpack_packages
from aenv_cli.runtime.templates import base, interpreter


@dataclass(frozen=True)
class Builtin:
    # Tar files, lowest first.
    layers: list[Path]
    config: ImageConfig
    start_cmd: str = ""
    ready_cmd: str = ""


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


def _make_tiny(folder: Path) -> None:
    hint = "run `sudo apt-get update`; the tiny template is made from the busybox-static package"
    package = folder / "package"
    unpack_packages(["busybox-static"], package, hint=hint)
    busybox = next(package.rglob("bin/busybox"))
    applets = set(run_tool([str(busybox), "--list"], hint=hint).split()) - {"busybox"}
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


def _tiny() -> Builtin:
    return Builtin([cached("templates/tiny-2", _make_tiny) / "layer.tar"], ImageConfig(cmd=("/bin/sh",)))


def _base() -> Builtin:
    return Builtin([base.base_layer()], base.CONFIG, ready_cmd=base.READY_CMD)


def _interpreter() -> Builtin:
    return Builtin(
        interpreter.interpreter_layers(), base.CONFIG, interpreter.START_CMD, interpreter.READY_CMD
    )


BUILTINS: dict[str, Callable[[], Builtin]] = {
    "tiny": _tiny,
    "base": _base,
    "code-interpreter-v1": _interpreter,
}
