"""Shared folders: files of the host that guests read and write while they run. See docs/shared-folders.md."""

from aenv_cli.runtime.folders.seeding import seed
from aenv_cli.runtime.folders.shares import Share, shares_of
from aenv_cli.runtime.folders.sharing import SharedFolders

__all__ = ["Share", "SharedFolders", "seed", "shares_of"]
