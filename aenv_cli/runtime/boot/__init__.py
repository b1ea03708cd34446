"""The guest's kernel and initramfs, made from the distribution's own packages."""

from aenv_cli.runtime.boot.image import BootImage, prepare_boot_image
from aenv_cli.runtime.boot.kernel import Kernel, find_kernel

__all__ = ["BootImage", "Kernel", "find_kernel", "prepare_boot_image"]
