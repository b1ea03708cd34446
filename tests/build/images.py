"""Images that get their packages on the host, since a test's guests have no network."""

import shutil
from pathlib import Path

import pytest

from aenv_cli.runtime.boot.packages import cached
from aenv_cli.runtime.templates.bootstrap import bootstrap
from tests.support.oci import write_layout


def system_image() -> str:
    """Return the source of an image with systemd, dockerd and busybox."""
    if not shutil.which("mmdebstrap"):
        pytest.skip("the image is made with mmdebstrap, which is not installed")

    def make(folder: Path) -> None:
        tar = folder / "layer.tar"
        bootstrap(tar, ("systemd", "systemd-sysv", "dbus", "docker.io", "iptables", "busybox-static"))
        write_layout(folder / "layout", [tar.read_bytes()], compression="")
        tar.unlink()

    return f"oci:{cached('tests/system-1', make)}/layout:latest"
