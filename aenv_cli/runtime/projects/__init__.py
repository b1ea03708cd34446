"""For whom the node acts: the operator, who sees everything, or one project, which sees only its own."""

from aenv_cli.runtime.projects.caller import (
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
)
from aenv_cli.runtime.projects.names import project_of, qualified, shown

__all__ = [
    "GRANTS",
    "OPERATOR",
    "Caller",
    "Grant",
    "acting_as",
    "current_caller",
    "current_project",
    "is_granted",
    "project_of",
    "qualified",
    "require",
    "sees",
    "shown",
    "unscoped",
]
