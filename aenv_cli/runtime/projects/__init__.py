"""For whom the node acts: the operator, who sees everything, or one project, which sees only its own."""

from aenv_cli.callers import (
    GRANTS,
    OPERATOR,
    Caller,
    Grant,
    acting_as,
    current_caller,
    current_project,
    is_granted,
    require,
    sees,
    unscoped,
    within,
)
from aenv_cli.runtime.projects.names import PROJECT_NAME, is_shared, project_of, qualified, shown

__all__ = [
    "GRANTS",
    "OPERATOR",
    "PROJECT_NAME",
    "Caller",
    "Grant",
    "acting_as",
    "current_caller",
    "current_project",
    "is_granted",
    "is_shared",
    "project_of",
    "qualified",
    "require",
    "sees",
    "shown",
    "unscoped",
    "within",
]
