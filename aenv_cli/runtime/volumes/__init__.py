"""Volumes: storage that outlives sandboxes, and that they mount."""

from aenv_cli.runtime.catalog.volumes import Claim, Volume, VolumeKind, VolumeMode
from aenv_cli.runtime.volumes.attachment import Attachments
from aenv_cli.runtime.volumes.claims import Claims
from aenv_cli.runtime.volumes.container_volumes import ContainerVolumes
from aenv_cli.runtime.volumes.contents import Contents
from aenv_cli.runtime.volumes.directory import Directory, LocalDirectory
from aenv_cli.runtime.volumes.expiry import CopyExpiry
from aenv_cli.runtime.volumes.folders import FolderVolumes
from aenv_cli.runtime.volumes.service import VolumeRecipe, Volumes

__all__ = [
    "Attachments",
    "Claim",
    "Claims",
    "ContainerVolumes",
    "Contents",
    "CopyExpiry",
    "Directory",
    "FolderVolumes",
    "LocalDirectory",
    "Volume",
    "VolumeKind",
    "VolumeMode",
    "VolumeRecipe",
    "Volumes",
]
