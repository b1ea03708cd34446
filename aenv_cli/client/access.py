"""What the caller lends the node for a transfer, since the node outlives the caller's shell."""

import os

from aenv_cli.client.connection import Connection
from aenv_cli.client.models import Json
from aenv_cli.credentials import Credentials

_LOCAL_IMAGES = ("oci", "oci-archive", "docker-archive")
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR")
_DOCKER = ("DOCKER_CONFIG", "HOME", "PATH", "DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR", "GNUPGHOME")
_LENT = {*_PROXIES, *map(str.lower, _PROXIES), *_CERTIFICATES, *_DOCKER, "AENV_OVERLAYBD_BASE"}
_PATH_ENDINGS = ("_FILE", "_DIR", "_BUNDLE", "DOCKER_CONFIG", "GNUPGHOME", "OVERLAYBD_BASE")


def absolute_source(source: str) -> str:
    """Make the path of `oci:DIR` and its kin absolute."""
    kind, colon, rest = source.partition(":")
    if colon and rest and kind in _LOCAL_IMAGES:
        return f"{kind}:{os.path.abspath(os.path.expanduser(rest))}"
    return source


def lend(connection: Connection, *references: str) -> Json:
    """A remote server gets only the secrets that `references` can need."""
    mirror = connection.settings.registry_mirror
    logins = Credentials.load(connection.home).logins
    env = {name: value for name, value in os.environ.items() if value and name.isascii()}
    aws = {name: value for name, value in env.items() if name.startswith("AWS_")}
    if connection.url:
        hosts = {_registry_of(reference) for reference in references}
        if "docker.io" in hosts:
            hosts.add(mirror.lower().rpartition("://")[2].partition("/")[0])
        return {
            "mirror": mirror,
            "logins": {host: login for host, login in logins.items() if host in hosts},
            "env": aws if any(reference.lower().startswith("s3://") for reference in references) else {},
        }
    lent = aws | {name: env[name] for name in _LENT & env.keys()}
    paths = {
        name: os.path.abspath(os.path.expanduser(value))
        for name, value in lent.items()
        if name.endswith(_PATH_ENDINGS)
    }
    return {"mirror": mirror, "logins": logins, "env": lent | paths}


def _registry_of(reference: str) -> str:
    host, slash, _ = reference.lower().removeprefix("docker://").partition("/")
    is_host = slash and ("." in host or ":" in host or host == "localhost")
    return host if is_host and not host.endswith(".docker.io") else "docker.io"
