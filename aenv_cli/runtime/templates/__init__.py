"""Making the snapshots that sandboxes start from."""

from aenv_cli.runtime.templates.baking import Readiness
from aenv_cli.runtime.templates.service import DriveRequest, Recipe, Shape, Templates

__all__ = ["DriveRequest", "Readiness", "Recipe", "Shape", "Templates"]
