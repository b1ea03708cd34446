"""The caller of the request that is being served. Tasks and threads that do its work inherit it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, get_args

from aenv_cli.errors import Forbidden

Grant = Literal["aws", "logins", "host-ports", "private-addresses"]
GRANTS: tuple[Grant, ...] = get_args(Grant)


@dataclass(frozen=True)
class Caller:
    # Empty for the operator, as whom the node also does its own work.
    project: str = ""
    grants: frozenset[Grant] = frozenset()
    # The names of the operator's templates that every project may use.
    shared: frozenset[str] = frozenset()
    # The digest of its key, by which other nodes know it.
    key: str = ""


OPERATOR = Caller()
_caller = ContextVar("caller", default=OPERATOR)


def current_caller() -> Caller:
    return _caller.get()


def current_project() -> str:
    return _caller.get().project


@contextmanager
def acting_as(caller: Caller) -> Iterator[None]:
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


def within(project: str) -> AbstractContextManager[None]:
    """For what the node or the operator does to a project's object, whose names are that project's."""
    return nullcontext() if project == current_project() else acting_as(Caller(project))


def unscoped() -> AbstractContextManager[None]:
    """For work that a request sets off and that concerns every project, such as a timer or a collection."""
    return within("")


def sees(project: str) -> bool:
    """Whether the caller may know of an object of that project."""
    return current_project() in ("", project)


def is_granted(grant: Grant) -> bool:
    caller = _caller.get()
    return not caller.project or grant in caller.grants


def require(grant: Grant, action: str) -> None:
    """`action` completes "cannot ...", as in "mount /srv/data"."""
    if not is_granted(grant):
        project = current_project()
        raise Forbidden(
            f"cannot {action}: project {project} lacks the grant {grant}",
            hint=f"the operator gives it with `aenv project set {project} --grant {grant}`",
        )
