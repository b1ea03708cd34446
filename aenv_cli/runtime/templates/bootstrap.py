"""A root file system of the host's own distribution, made by mmdebstrap from the host's apt sources."""

import hashlib
import io
import os
import re
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.errors import MissingDependency
from aenv_cli.runtime.boot.packages import cached, find_archives, run_tool

_BOOTSTRAP_SECONDS = 3600
_HINT = "run `sudo apt-get update && sudo apt-get install mmdebstrap uidmap`"
_INSTEAD = "pull an image under the template's name: `aenv pull IMAGE --name NAME`"
_LEFT_OUT = ("/usr/share/man/*/*", "/usr/share/info/*", "/usr/share/locale/*", "/usr/share/doc/*")
# mmdebstrap copies these from the host, or makes them once for what must differ between sandboxes.
_FORGET_HOST = "rm -f /etc/hostname /etc/resolv.conf /var/lib/dbus/machine-id"


def bootstrap(
    target: Path, packages: Sequence[str], script: str = ":", architecture: Architecture = HOST
) -> None:
    """Write a tar of the smallest system that has `packages`, after running `script` in it as root."""
    suite, (keyring, sources) = find_archives(architecture, hint=_INSTEAD)
    if architecture != HOST:
        _check_user_emulation(architecture)
    # A password in a mirror's address stays on the host.
    public = "".join(re.sub(r"//[^/ ]*@", "//", source) + "\n" for source in sources)
    (target.parent / "sources.list").write_text(public)
    (target.parent / "customize").write_text(f"set -e\n{script}\n{_FORGET_HOST}\nrm /customize\n")
    argv = [
        *("mmdebstrap", "--variant=minbase", "--format=tar"),
        f"--mode={'unshare' if os.geteuid() else 'root'}",
        f"--keyring={keyring}",
        *(f"--architectures={architecture}", "--skip=check/qemu"),
        f"--include={','.join(('ca-certificates', *packages))}",
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in _LEFT_OUT),
        "--dpkgopt=path-include=/usr/share/doc/*/copyright",
        "--customize-hook=upload sources.list /etc/apt/sources.list",
        "--customize-hook=upload customize /customize",
        '--customize-hook=chroot "$1" sh /customize',
        *(suite, target.name, *sources),
    ]
    run_tool(argv, hint=_HINT, cwd=target.parent, seconds=_BOOTSTRAP_SECONDS)


def _check_user_emulation(architecture: Architecture) -> None:
    """The packages' own scripts run on the host, and their programs are the other architecture's."""
    if not Path(f"/proc/sys/fs/binfmt_misc/qemu-{architecture.traits.machine}").exists():
        raise MissingDependency(
            f"to make this template for {architecture.platform}, the host must be able to run its programs",
            hint=f"run `sudo apt-get install qemu-user-static`, or {_INSTEAD}",
        )


def layer_of(files: Mapping[str, bytes]) -> Path:
    """Return a cached tar of files that belong to root."""

    def write(folder: Path) -> None:
        with tarfile.open(folder / "layer.tar", "w") as archive:
            for name, data in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))

    return (
        cached(f"templates/files-{hashlib.sha256(repr(files).encode()).hexdigest()[:16]}", write)
        / "layer.tar"
    )
