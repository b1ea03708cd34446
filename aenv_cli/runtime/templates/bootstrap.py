"""A root file system of the host's own distribution, made by mmdebstrap from the host's apt sources."""

import hashlib
import io
import os
import platform
import re
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from aenv_cli.errors import MissingDependency
from aenv_cli.runtime.boot.packages import cached, run_tool

_BOOTSTRAP_SECONDS = 3600
_HINT = "run `sudo apt-get update && sudo apt-get install mmdebstrap uidmap`"
_KEYRINGS = {
    "Debian": "/usr/share/keyrings/debian-archive-keyring.gpg",
    "Ubuntu": "/usr/share/keyrings/ubuntu-archive-keyring.gpg",
}
_LEFT_OUT = ("/usr/share/man/*/*", "/usr/share/info/*", "/usr/share/locale/*", "/usr/share/doc/*")
# mmdebstrap copies these from the host, or makes them once for what must differ between sandboxes.
_FORGET_HOST = "rm -f /etc/hostname /etc/resolv.conf /var/lib/dbus/machine-id"


def bootstrap(target: Path, packages: Sequence[str], script: str = ":") -> None:
    """Write a tar of the smallest system that has `packages`, after running `script` in it as root."""
    release = platform.freedesktop_os_release()
    suite = (
        release.get("UBUNTU_CODENAME") or release.get("DEBIAN_CODENAME") or release.get("VERSION_CODENAME")
    )
    if not suite:
        raise MissingDependency(
            "this template is made from Debian's or Ubuntu's packages, and the host runs neither",
            hint="pull an image under the template's name: `aenv pull IMAGE --name NAME`",
        )
    targets = "$(ORIGIN) $(REPO_URI) $(RELEASE) $(COMPONENT)"
    listing = run_tool(["apt-get", "indextargets", "--format", targets, "Identifier: Packages"], hint=_HINT)
    origin, sources = distribution_sources(listing, suite)
    # A password in a mirror's address stays on the host.
    public = "".join(re.sub(r"//[^/ ]*@", "//", source) + "\n" for source in sources)
    (target.parent / "sources.list").write_text(public)
    (target.parent / "customize").write_text(f"set -e\n{script}\n{_FORGET_HOST}\nrm /customize\n")
    argv = [
        *("mmdebstrap", "--variant=minbase", "--format=tar"),
        f"--mode={'unshare' if os.geteuid() else 'root'}",
        f"--keyring={_KEYRINGS[origin]}",
        f"--include={','.join(('ca-certificates', *packages))}",
        *(f"--dpkgopt=path-exclude={pattern}" for pattern in _LEFT_OUT),
        "--dpkgopt=path-include=/usr/share/doc/*/copyright",
        "--customize-hook=upload sources.list /etc/apt/sources.list",
        "--customize-hook=upload customize /customize",
        '--customize-hook=chroot "$1" sh /customize',
        *(suite, target.name, *sources),
    ]
    run_tool(argv, hint=_HINT, cwd=target.parent, seconds=_BOOTSTRAP_SECONDS)


def distribution_sources(listing: str, suite: str) -> tuple[str, list[str]]:
    """Return the distribution's name and its lines for sources.list, without other vendors' archives."""
    components: dict[tuple[str, str, str], dict[str, None]] = {}
    for fields in map(str.split, listing.splitlines()):
        if (
            len(fields) == 4
            and fields[0] in _KEYRINGS
            and re.fullmatch(rf"{suite}(-updates|-security)?", fields[2])
        ):
            components.setdefault((fields[0], fields[1], fields[2]), {})[fields[3]] = None
    if not components:
        raise MissingDependency(f"apt knows no archive of the distribution's release {suite}", hint=_HINT)
    lines = [f"deb {_address(uri)} {name} {' '.join(parts)}" for (_, uri, name), parts in components.items()]
    return next(iter(components))[0], lines


def _address(uri: str) -> str:
    """A list of mirrors is a file of the host, which a guest lacks: take its first entry."""
    if not uri.startswith("mirror+file:"):
        return uri
    entries = Path(uri.removeprefix("mirror+file:").rstrip("/")).read_text().splitlines()
    return next(entry.split()[0] for entry in entries if entry.strip() and not entry.startswith("#"))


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
