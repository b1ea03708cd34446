"""A real Debian image, made once from the machine's own apt sources."""

import fcntl
import io
import subprocess
import tarfile
import tempfile
from pathlib import Path

from tests.convert.tars import file, hardlink, whiteout

TAG = "12"
# Raise the number when the recipe changes, so that no cache keeps the old image.
_CACHE = Path.home() / ".cache" / "aenv-tests" / "debian-1"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

_ODDITIES = [
    whiteout("etc/motd"),
    file("opt/original", b"one inode, two names\n", xattrs={"user.origin": b"aenv"}),
    hardlink("opt/alias", "opt/original"),
    file("opt/setuid", b"#!/bin/sh\n", mode=0o4755),
]


def debian_layout() -> Path:
    """Return an OCI layout with the tag `12`: minbase and procps, then python3 and a few odd files.

    The second layer removes /etc/motd and adds /opt/original (with an xattr), its hard link
    /opt/alias, and /opt/setuid. Treat the layout as read-only: all tests share it.
    """
    _CACHE.parent.mkdir(parents=True, exist_ok=True)
    with _CACHE.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _CACHE.exists():
            with tempfile.TemporaryDirectory(dir=_CACHE.parent) as scratch:
                _build(Path(scratch)).rename(_CACHE)
    return _CACHE


def _build(scratch: Path) -> Path:
    whole, base, upper, layout = (scratch / name for name in ("all.tar", "base.tar", "upper.tar", "layout"))
    keyring = [f"--keyring={_KEYRING}"] if _KEYRING.exists() else []
    options = ["--variant=minbase", "--include=procps,python3", *keyring]
    whole.write_bytes(_run("mmdebstrap", *options, "bookworm", "-", *_debian_sources()))
    _split(whole, base, upper)
    image = f"{layout}:{TAG}"
    _run("umoci", "init", "--layout", layout)
    _run("umoci", "new", "--image", image)
    for layer in (base, upper):
        _run("umoci", "raw", "add-layer", "--image", image, layer)
    _run("umoci", "config", "--image", image, f"--config.env=PATH={_PATH}", "--config.cmd=bash")
    _run("umoci", "gc", "--layout", layout)
    return layout


def _debian_sources() -> list[str]:
    """Return the Debian mirror that apt uses. Without one, as on Ubuntu, mmdebstrap picks its own."""
    listing = _run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    return listing.decode().split()[:1]


def _split(whole: Path, base: Path, upper: Path) -> None:
    """Move Python's files to a layer of their own, which saves a second bootstrap."""
    with tarfile.open(whole) as source, tarfile.open(base, "w") as lower, tarfile.open(upper, "w") as higher:
        for info in source:
            is_python = "python3" in info.name or "python3" in info.linkname
            (higher if is_python else lower).addfile(info, source.extractfile(info) if info.isreg() else None)
        for info, data in _ODDITIES:
            higher.addfile(info, io.BytesIO(data))


def _run(*argv: str | Path) -> bytes:
    done = subprocess.run(["nice", *argv], stdin=subprocess.DEVNULL, capture_output=True, timeout=900)
    if done.returncode:
        raise RuntimeError(f"{argv[0]} failed:\n{done.stderr.decode(errors='replace')[-3000:]}")
    return done.stdout
