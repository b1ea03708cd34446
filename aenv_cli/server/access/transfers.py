"""What a transfer may use of the node's own keys and of its network."""

from urllib.parse import urlsplit

from aenv_cli.config import Settings
from aenv_cli.registry.reach import Reach
from aenv_cli.runtime.network.addresses import CLOSED_RANGES
from aenv_cli.runtime.network.policy import Policy
from aenv_cli.runtime.projects import current_project, is_granted


def limits_of_caller(settings: Settings) -> dict[str, object]:
    """Return the fields of `Access` that no request's body may choose."""
    return {
        "project": current_project(),
        "node_aws": is_granted("aws"),
        "node_logins": is_granted("logins"),
        "reach": None if is_granted("private-addresses") else reach_of_guests(settings),
    }


def reach_of_guests(settings: Settings) -> Reach:
    """The node's mirror is open too, since it stands in for Docker Hub."""
    policy = Policy.parse(settings.subnet, settings.open_to_guests)
    endpoints = {(str(host), port) for host, port in (*policy.endpoints, *policy.names)}
    endpoints |= {("127.0.0.1", port) for port in policy.host_ports}
    if mirror := settings.registry_mirror:
        url = urlsplit(mirror if "://" in mirror else f"https://{mirror}")
        endpoints.add((url.hostname or "", url.port or (80 if url.scheme == "http" else 443)))
    return Reach(
        closed=(*CLOSED_RANGES, policy.subnet), ranges=policy.ranges, endpoints=tuple(sorted(endpoints))
    )
