"""What each route tells a cluster's gateway, which chooses the node that serves a request."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

Endpoint = TypeVar("Endpoint", bound=Callable[..., object])


class About(Enum):
    # A port of a sandbox, or its envd. It has no route.
    TRAFFIC = auto()
    SANDBOX = auto()
    # A running command, whose ID begins with its sandbox's.
    COMMAND = auto()
    NEW_SANDBOX = auto()
    # A private network, whose members are all on one node.
    NETWORK = auto()
    # Docker names the container that is to join or leave a network there.
    CONTAINER_IN_BODY = auto()
    # The builds of one template run on one node, which also has their files.
    NEW_BUILD = auto()
    TEMPLATE = auto()
    BUILD_CONTEXT = auto()
    UPLOAD_LINK = auto()
    NODE = auto()
    # A folder volume's files, which one node has.
    FOLDER = auto()
    # Several nodes each have a part of the answer.
    SURVEY = auto()
    ANYWHERE = auto()


class Does(Enum):
    """What the gateway has a part in, beside choosing the node."""

    SHOW_SANDBOX = auto()
    REMOVE_SANDBOX = auto()
    RESUME_SANDBOX = auto()
    START_BUILD = auto()
    REPORT_BUILD = auto()
    GIVE_UPLOAD_LINK = auto()


@dataclass(frozen=True)
class Dispatch:
    """A route's rule. The default sends a request to the owner of the sandbox that it names, if any."""

    about: About = About.SANDBOX
    # The parameters, of the path or the query, that name the subject. A request with none is served anywhere.
    by: tuple[str, ...] = ("sandbox_id", "sandbox")
    # Whether it may name a template or a snapshot, so that the node must first learn of the others' changes.
    uses_snapshots: bool = False
    does: Does | None = None

    def __call__(self, endpoint: Endpoint) -> Endpoint:
        """As a decorator, it replaces the rule of the route's router."""
        vars(endpoint)["dispatch"] = self
        return endpoint


NEW_SANDBOX = Dispatch(About.NEW_SANDBOX, by=(), uses_snapshots=True)
NEW_BUILD = Dispatch(About.NEW_BUILD, by=(), uses_snapshots=True, does=Does.START_BUILD)
SURVEY = Dispatch(About.SURVEY, by=())
USES_SNAPSHOTS = Dispatch(uses_snapshots=True)


def about_template(by: str, does: Does | None = None) -> Dispatch:
    return Dispatch(About.TEMPLATE, (by,), uses_snapshots=True, does=does)
