"""The pinned release of Firecracker, in the download cache."""

import hashlib
import io
import tarfile
import time
from pathlib import Path

from aenv_cli.architectures import HOST
from aenv_cli.errors import CorruptData, LimitExceeded, RemoteError
from aenv_cli.runtime.boot.packages import at_hand, cached

VERSION = "v1.16.1"
ARCHIVE = f"firecracker-{VERSION}-{HOST.traits.machine}.tgz"
SHA256 = HOST.traits.firecracker_sha256
RELEASES_URL = "https://github.com/firecracker-microvm/firecracker/releases/download"
MAX_ARCHIVE_BYTES = 128 << 20
_FOLDER = f"firecracker-{VERSION}"
_SILENCE_SECONDS, _TOTAL_SECONDS = 30, 900
_HINT = "check the network, or set AENV_FIRECRACKER_RELEASES to a mirror, or AENV_FIRECRACKER to the program"


def installed_release() -> Path | None:
    folder = at_hand(_FOLDER)
    return folder / "firecracker" if folder else None


def download_release(releases_url: str = "") -> Path:
    """Fetch Firecracker and its jailer unless they are here, and return the path of the former."""
    url = f"{(releases_url or RELEASES_URL).rstrip('/')}/{VERSION}/{ARCHIVE}"

    def unpack(folder: Path) -> None:
        data = _fetch(url)
        if (digest := hashlib.sha256(data).hexdigest()) != SHA256:
            raise CorruptData(f"{ARCHIVE} came with the SHA-256 {digest}, not {SHA256}", hint=_HINT)
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            members = {Path(member.name).name: member for member in archive if member.isfile()}
            for name in ("firecracker", "jailer"):
                member = members.get(f"{name}-{VERSION}-{HOST.traits.machine}")
                if not member or not (content := archive.extractfile(member)):
                    raise CorruptData(f"{ARCHIVE} holds no {name}", hint=_HINT)
                (folder / name).write_bytes(content.read())
                (folder / name).chmod(0o755)

    return cached(_FOLDER, unpack) / "firecracker"


def _fetch(url: str) -> bytes:
    import httpx  # Only here, so that choosing a VMM does not pay for its import.

    data, deadline = bytearray(), time.monotonic() + _TOTAL_SECONDS
    failed = f"cannot download {ARCHIVE}"
    try:
        with httpx.stream("GET", url, follow_redirects=True, timeout=_SILENCE_SECONDS) as response:
            if not response.is_success:
                raise RemoteError(f"{failed}: {response.url.host} answers {response.status_code}", hint=_HINT)
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > MAX_ARCHIVE_BYTES or time.monotonic() > deadline:
                    limits = f"{MAX_ARCHIVE_BYTES >> 20} MiB or {_TOTAL_SECONDS} s"
                    raise LimitExceeded(f"{failed}: it passes the limit of {limits}", hint=_HINT)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise RemoteError(f"{failed}: {str(error) or 'no answer'}", hint=_HINT) from None
    return bytes(data)
