"""The projects that the operator has made: their keys, their grants and their quotas."""

from aenv_cli.runtime.tenancy.directory import Directory, Key, Project, digest_of, is_key
from aenv_cli.runtime.tenancy.quotas import DiskQuota, DiskUse, RunningQuota
from aenv_cli.runtime.tenancy.service import Projects
from aenv_cli.runtime.tenancy.store import CatalogStore, Live, Machine, ProjectStore

__all__ = [
    "CatalogStore",
    "Directory",
    "DiskQuota",
    "DiskUse",
    "Key",
    "Live",
    "Machine",
    "Project",
    "ProjectStore",
    "Projects",
    "RunningQuota",
    "digest_of",
    "is_key",
]
