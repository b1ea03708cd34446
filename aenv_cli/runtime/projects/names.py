"""Two projects may use the same name. It is stored, and shown to the operator, as PROJECT~NAME."""

from aenv_cli.runtime.projects.caller import current_project

# No name of a project, or that a user gives, has it.
SEPARATOR = "~"


def qualified(name: str, project: str | None = None) -> str:
    """Return the key under which a project's name is stored. The default project is the caller's."""
    project = current_project() if project is None else project
    return f"{project}{SEPARATOR}{name}" if project and name else name


def project_of(key: str) -> str:
    project, separator, _ = key.partition(SEPARATOR)
    return project if separator else ""


def shown(key: str) -> str:
    """Return a stored name as the caller knows it."""
    project = current_project()
    return key.removeprefix(f"{project}{SEPARATOR}") if project else key
