"""Making a guest trust the proxy's authority.

The certificates go into /dev, which is memory, and variables point programs at them. A mount over the image's
bundle would reach more programs, but `update-ca-certificates` and pip fail where they cannot replace a file.
"""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import certifi

from aenv_cli.errors import LimitExceeded
from aenv_cli.runtime.agent import Agent, GuestFileError
from aenv_cli.runtime.network import EgressRules

_FOLDER = "/dev/.aenv"
# The authority on top of all that programs trusted before, and on top of Node's extra certificates.
_BUNDLE, _EXTRA = f"{_FOLDER}/ca-bundle.pem", f"{_FOLDER}/ca.pem"
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "AWS_CA_BUNDLE"),
    *("CARGO_HTTP_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"),
)
_EXTRA_VARIABLES = ("NODE_EXTRA_CA_CERTS", "DENO_CERT")
_VARIABLES = dict.fromkeys(_BUNDLE_VARIABLES, _BUNDLE) | dict.fromkeys(_EXTRA_VARIABLES, _EXTRA)
# Debian's and Alpine's, Red Hat's, and SUSE's.
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
)
_FILE_LIMIT = 2 << 20
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def needs_trust(rules: EgressRules) -> bool:
    return bool(rules.proxy and rules.proxy.domains)


def trust_variables(rules: EgressRules | None) -> Mapping[str, str]:
    return _VARIABLES if rules and needs_trust(rules) else {}


async def install(agent: Agent, image_env: Mapping[str, str], name: str, certificate: bytes) -> None:
    """A guest that comes back with this authority in its memory costs one read."""
    title = f"# {name}\n".encode()
    if (await _read(agent, _EXTRA)).startswith(title):
        return

    async def own(variables: Iterable[str], *paths: str) -> list[bytes]:
        named = {image_env[one] for one in variables if one in image_env} - {_BUNDLE, _EXTRA}
        return [await _read(agent, path) for path in (*paths, *sorted(named))]

    # certifi's are what Python's HTTP clients trust where no variable is set.
    bundles = [*await own(_BUNDLE_VARIABLES, *_SYSTEM_BUNDLES), Path(certifi.where()).read_bytes()]
    extras = await own(_EXTRA_VARIABLES)
    await agent.files.write(_BUNDLE, title + _joined([certificate, *bundles]), parents=True)
    await agent.files.write(_EXTRA, title + _joined([certificate, *extras]))


async def _read(agent: Agent, path: str) -> bytes:
    with suppress(GuestFileError, LimitExceeded):
        return await agent.files.read(path, limit=_FILE_LIMIT)
    return b""


def _joined(files: Iterable[bytes]) -> bytes:
    """Each certificate stands once, since every program parses them all."""
    found = (one for file in files for one in _CERTIFICATE.findall(file))
    return b"".join(one + b"\n" for one in {b"".join(one.split()): one for one in found}.values())
