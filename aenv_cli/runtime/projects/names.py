"""Two projects may use the same name. It is stored, and shown to the operator, as PROJECT~NAME."""

import re

from aenv_cli.callers import current_caller, current_project

PROJECT_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")
# No name of a project, or that a user gives, has it.
SEPARATOR = "~"


def qualified(name: str, project: str | None = None) -> str:
    """Return the key under which a project's name is stored. The default project is the caller's."""
    project = current_project() if project is None else project
    return f"{project}{SEPARATOR}{name}" if project and name else name


def project_of(key: str) -> str:
    project, separator, _ = key.partition(SEPARATOR)
    return project if separator and PROJECT_NAME.fullmatch(project) else ""


def shown(key: str) -> str:
    """Return a stored name as the caller knows it."""
    project = current_project()
    return key.removeprefix(f"{project}{SEPARATOR}") if project else key


def is_shared(name: str) -> bool:
    """Whether the operator shares the template of that name with the caller. A name brings its tags."""
    shared, (untagged, _, tag) = current_caller().shared, name.rpartition(":")
    return name in shared or (untagged in shared and "/" not in tag)
