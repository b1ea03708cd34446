"""The variables that decide how a registry or a store is reached."""

import ipaddress
import os
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from aenv_cli.registry.access import Access

# None of these names a file or a program, which a caller on another host must not choose.
_PORTABLE = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AENV_S3_REQUESTER_PAYS",
    "AENV_S3_ENCRYPTION",
    "AENV_S3_KMS_KEY",
)


def is_on_this_host(access: Access) -> bool:
    """Tell whether the environment of `access` describes this host's files, programs and network."""
    return access.local_paths or not access.env


def environment(access: Access) -> dict[str, str]:
    """Return the caller's variables, or the node's own where the caller sent none. They never mix."""
    env = access.env or {
        name: value
        for name, value in os.environ.items()
        if access.node_aws or not name.startswith(("AWS_", "AENV_S3_"))
    }
    return {
        name: value for name, value in env.items() if value and (is_on_this_host(access) or name in _PORTABLE)
    }


def is_loopback(hostname: str) -> bool:
    try:
        return ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        return hostname == "localhost"


def proxy_for(url: str, env: Mapping[str, str]) -> str | None:
    """Return the proxy that HTTPS_PROXY, HTTP_PROXY and NO_PROXY choose for a URL, as Docker reads them."""

    def setting(name: str) -> str:
        return env.get(name.upper()) or env.get(name, "")

    target = urlsplit(url)
    hostname, port = target.hostname or "", target.port or (443 if target.scheme == "https" else 80)
    proxy = setting(f"{target.scheme}_proxy")
    exempt = setting("no_proxy").lower().replace(",", " ").split()
    if not proxy or is_loopback(hostname) or any(_covers(rule, hostname, port) for rule in exempt):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(rule: str, hostname: str, port: int) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(hostname) in ipaddress.ip_network(rule, strict=False)
    domain = rule.removesuffix(f":{port}").lstrip("*.").strip("[]")
    return rule == "*" or hostname == domain or hostname.endswith(f".{domain}")
