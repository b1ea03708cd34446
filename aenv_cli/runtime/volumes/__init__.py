"""Volumes: storage that outlives sandboxes, and that they mount."""

from aenv_cli.runtime.catalog.volumes import Claim, Volume, VolumeKind, VolumeMode
from aenv_cli.runtime.volumes.directory import Directory, LocalDirectory
from aenv_cli.runtime.volumes.service import Volumes

__all__ = ["Claim", "Directory", "LocalDirectory", "Volume", "VolumeKind", "VolumeMode", "Volumes"]
