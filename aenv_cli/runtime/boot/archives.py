"""The archives of the host's distribution, as apt knows them, for either architecture."""

import platform
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from aenv_cli.architectures import HOST, Architecture
from aenv_cli.errors import MissingDependency

LISTING = (
    *("apt-get", "indextargets", "--format"),
    *("$(ORIGIN) $(REPO_URI) $(RELEASE) $(COMPONENT)", "Identifier: Packages"),
)
_KEYRINGS = {
    "Debian": "/usr/share/keyrings/debian-archive-keyring.gpg",
    "Ubuntu": "/usr/share/keyrings/ubuntu-archive-keyring.gpg",
}


class Archives(NamedTuple):
    keyring: str
    # As sources.list has them.
    lines: list[str]


def host_suite() -> str | None:
    release = platform.freedesktop_os_release()
    return release.get("UBUNTU_CODENAME") or release.get("DEBIAN_CODENAME") or release.get("VERSION_CODENAME")


def distribution_archives(listing: str, suite: str, architecture: Architecture = HOST) -> Archives:
    """Read what `LISTING` prints, and leave out other vendors' archives."""
    components: dict[tuple[str, str, str], dict[str, None]] = {}
    for fields in map(str.split, listing.splitlines()):
        if (
            len(fields) == 4
            and fields[0] in _KEYRINGS
            and re.fullmatch(rf"{suite}(-updates|-security)?", fields[2])
        ):
            components.setdefault((fields[0], fields[1], fields[2]), {})[fields[3]] = None
    if not components:
        raise MissingDependency(
            f"apt knows no archive of the distribution's release {suite}", hint="run `sudo apt-get update`"
        )
    lines = [
        f"deb {_address(uri, architecture)} {name} {' '.join(parts)}"
        for (_, uri, name), parts in components.items()
    ]
    return Archives(_KEYRINGS[next(iter(components))[0]], list(dict.fromkeys(lines)))


def _address(uri: str, architecture: Architecture) -> str:
    # A list of mirrors is a file of the host, which a guest lacks: take its first entry.
    if uri.startswith("mirror+file:"):
        entries = Path(uri.removeprefix("mirror+file:").rstrip("/")).read_text().splitlines()
        uri = next(entry.split()[0] for entry in entries if entry.strip() and not entry.startswith("#"))
    if architecture != HOST and (urlsplit(uri).hostname or "").endswith(".ubuntu.com"):
        return architecture.traits.ubuntu_archive
    return uri
