"""OverlayBD's layer formats, LSMT and ZFile. Offsets and lengths are in bytes throughout."""

from aenv_cli.overlaybd.chain import Chain
from aenv_cli.overlaybd.compaction import compact, export_layer
from aenv_cli.overlaybd.layer import Layer
from aenv_cli.overlaybd.source import BlobSource, FileSource
from aenv_cli.overlaybd.writable import WritableLayer
from aenv_cli.overlaybd.writer import LayerWriter
from aenv_cli.overlaybd.zfile import Algorithm

__all__ = [
    "Algorithm",
    "BlobSource",
    "Chain",
    "FileSource",
    "Layer",
    "LayerWriter",
    "WritableLayer",
    "compact",
    "export_layer",
]
