"""Making the snapshots that sandboxes start from."""

from aenv_cli.runtime.templates.baking import Readiness
from aenv_cli.runtime.templates.recipes import DRIVE_LIMIT, DriveRequest, Recipe, Shape
from aenv_cli.runtime.templates.service import Templates

__all__ = ["DRIVE_LIMIT", "DriveRequest", "Readiness", "Recipe", "Shape", "Templates"]
