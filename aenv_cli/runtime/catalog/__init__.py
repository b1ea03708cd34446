"""The SQLite file that says which snapshots and sandboxes exist."""

from aenv_cli.runtime.catalog.database import Catalog

__all__ = ["Catalog"]
