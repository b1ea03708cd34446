"""What a request is about, as far as choosing its node goes. This is all that the gateway knows of routes."""

import re
from enum import Enum, auto
from typing import NamedTuple

from starlette.datastructures import QueryParams
from starlette.types import Scope

from aenv_cli.runtime.build.names import split_tag
from aenv_cli.server.auth import SIGNED_PREFIX
from aenv_cli.server.traffic import target_of
from aenv_cli.server.traffic.tokens import Signature

NATIVE = "/aenv/v1"
CREATIONS = ("/sandboxes", "/v2/sandboxes", "/sandboxes-cold", f"{NATIVE}/sandboxes")
_SURVEYS = ("/nodes", "/sandboxes/metrics", f"{NATIVE}/nodes", f"{NATIVE}/stats")
_SANDBOX = re.compile(rf"(?:/v2)?/sandboxes/([^/]+)|{NATIVE}/commands/([0-9a-f]+)-")
_TEMPLATE = re.compile(r"(?:/v2)?/templates/(.+?)(?:/files/[^/]+|/builds(?:/[^/]+(?:/status)?)?)?")
_USES_LIBRARY = re.compile(r"template|snapshot|build|rollback|diff|inspect|tree")
# Native routes whose query may name a sandbox, or else a snapshot.
_EITHER = {f"{NATIVE}/inspect": ("reference",), f"{NATIVE}/diff": ("new", "old")}


class About(Enum):
    # For a port of a sandbox, or for envd.
    TRAFFIC = auto()
    SIGNED_FILE = auto()
    SANDBOX = auto()
    NEW_SANDBOX = auto()
    # The builds of one template run on one node.
    NEW_BUILD = auto()
    BUILD_CONTEXT = auto()
    PINNED = auto()
    NODE = auto()
    # Several nodes each have a part of the answer.
    SURVEY = auto()
    ANYWHERE = auto()


class Subject(NamedTuple):
    about: About
    # The first of these that exists counts.
    references: tuple[str, ...] = ()


def template_pin(reference: str) -> str:
    return f"template {split_tag(reference)[0]}"


def context_pin(key: str) -> str:
    return f"context {key}"


def link_pin(query: QueryParams) -> str:
    return f"link {query.get('signature')}"


def subject_of(scope: Scope) -> Subject:
    if target := target_of(scope):
        return Subject(About.TRAFFIC, (target.sandbox_id,))
    if Signature.of(scope):
        return Subject(About.SIGNED_FILE)
    path, method, query = scope["path"], scope.get("method"), QueryParams(scope["query_string"])
    if method == "POST" and path in CREATIONS:
        return Subject(About.NEW_SANDBOX)
    if method == "POST" and path in ("/v3/templates", f"{NATIVE}/builds"):
        return Subject(About.NEW_BUILD)
    if method == "GET" and path in _SURVEYS:
        return Subject(About.SURVEY)
    if match := _SANDBOX.match(path):
        return Subject(About.SANDBOX, (match[1] or match[2],))
    if path.startswith(NATIVE) and (
        named := [query[key] for key in _EITHER.get(path, ("sandbox",)) if key in query]
    ):
        return Subject(About.SANDBOX, tuple(named))
    if path == f"{NATIVE}/builds/context":
        return Subject(About.BUILD_CONTEXT, (context_pin(query.get("key", "")),))
    if path in (f"{NATIVE}/build", f"{NATIVE}/build/watch"):
        return Subject(About.PINNED, (template_pin(query.get("build") or query.get("template", "")),))
    if path.startswith(SIGNED_PREFIX):
        return Subject(About.PINNED, (link_pin(query),))
    if match := _TEMPLATE.fullmatch(path):
        return Subject(About.PINNED, (template_pin(match[1]),))
    if node := path.removeprefix("/nodes/") if path.startswith("/nodes/") else None:
        return Subject(About.NODE, (node,))
    if path.startswith(f"{NATIVE}/nodes/") and query.get("node"):
        return Subject(About.NODE, (query["node"],))
    return Subject(About.ANYWHERE)


def uses_library(scope: Scope) -> bool:
    """Whether the request may name a template or a snapshot."""
    is_creation = scope.get("method") == "POST" and scope["path"] in CREATIONS
    return is_creation or bool(_USES_LIBRARY.search(scope["path"]))


def is_resume(scope: Scope) -> bool:
    return scope.get("method") == "POST" and scope["path"].endswith(("/resume", "/connect"))


def is_about_sandbox_itself(scope: Scope) -> bool:
    """Whether the path is that of a sandbox's record, and not of something that is done with it."""
    return scope["path"] in (f"{NATIVE}/sandbox", f"{NATIVE}/inspect") or bool(
        _SANDBOX.fullmatch(scope["path"])
    )
