"""What a request is about, as its route declares it."""

from collections.abc import Iterable
from typing import NamedTuple

from starlette.datastructures import QueryParams
from starlette.routing import BaseRoute, Match
from starlette.types import Scope

from aenv_cli.runtime.build.names import split_tag
from aenv_cli.runtime.projects import qualified
from aenv_cli.runtime.records import new_id
from aenv_cli.server.app import ROUTERS
from aenv_cli.server.context import Router
from aenv_cli.server.dispatch import About, Dispatch, Does
from aenv_cli.server.docker.app import ROUTERS as DOCKER_ROUTERS
from aenv_cli.server.docker.paths import is_docker, split_version

_ID_LENGTH = len(new_id())


def _rules(routers: Iterable[Router]) -> list[tuple[BaseRoute, Dispatch]]:
    return [
        (route, vars(getattr(route, "endpoint")).get("dispatch", router.dispatch))  # noqa: B009
        for router in routers
        for route in router.routes
    ]


_RULES, _DOCKER_RULES = _rules(ROUTERS), _rules(DOCKER_ROUTERS)


class Subject(NamedTuple):
    about: About
    # The first of these that exists counts.
    references: tuple[str, ...] = ()
    uses_snapshots: bool = False
    does: Does | None = None


def template_pin(reference: str) -> str:
    return qualified(f"template {split_tag(reference)[0]}")


def context_pin(key: str) -> str:
    return qualified(f"context {key}")


def link_pin(signature: str) -> str:
    return f"link {signature}"


def subject_of(scope: Scope) -> Subject:
    rules = _RULES
    if is_docker(scope):
        rules, scope = _DOCKER_RULES, {**scope, "path": split_version(scope["path"])[1]}
    for route, rule in rules:
        match, matched = route.matches(scope)
        if match is Match.FULL:
            return _subject(rule, {**QueryParams(scope["query_string"]), **matched["path_params"]})
    return Subject(About.ANYWHERE)


def _subject(rule: Dispatch, parameters: dict[str, str]) -> Subject:
    about, references = rule.about, tuple(filter(None, map(parameters.get, rule.by)))
    if rule.by and not references:
        about = About.ANYWHERE
    elif about is About.COMMAND:
        about, references = About.SANDBOX, (references[0][:_ID_LENGTH],)
    return Subject(about, references, rule.uses_snapshots, rule.does)
