"""Making the snapshots that sandboxes start from."""

from aenv_cli.runtime.templates.baking import Readiness
from aenv_cli.runtime.templates.service import DRIVE_LIMIT, DriveRequest, Recipe, Shape, Templates

__all__ = ["DRIVE_LIMIT", "DriveRequest", "Readiness", "Recipe", "Shape", "Templates"]
