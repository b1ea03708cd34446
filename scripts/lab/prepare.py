"""Put the emulated host's kernel and modules in a folder, and do out here what would be slow inside."""

import compileall
import contextlib
import importlib
import importlib.util
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import aenv_cli
from aenv_cli.errors import AenvError
from aenv_cli.runtime.boot import find_kernel, prepare_boot_image
from aenv_cli.runtime.boot.kernel import decompress
from aenv_cli.runtime.boot.packages import cached

# These import their parts only at first use.
LAZY_PACKAGES = (
    "_pytest anyio asyncio concurrent dns email encodings fastapi h11 httpcore hypothesis json "
    "pydantic pytest rich starlette tomllib typer uvicorn uvloop websockets"
)


def prepare_kernel(work: Path) -> None:
    kernel = find_kernel()
    modules = kernel.modules
    assert modules, "a distribution's kernel has modules"

    def index_modules(folder: Path) -> None:
        shutil.copytree(modules, folder / "lib/modules" / modules.name, symlinks=True)
        subprocess.run(["busybox", "depmod", "-b", folder, modules.name], check=True)

    (work / "modules").symlink_to(cached(f"lab/{modules.name}", index_modules) / "lib/modules" / modules.name)
    for name in ("overlay", "virtio_blk"):
        (work / f"{name}.ko").write_bytes(decompress(next(modules.rglob(f"{name}.ko*")).read_bytes(), name))
    for transport in ("serial", "vsock"):
        image = prepare_boot_image(kernel, transport)
    (work / "vmlinux").symlink_to(image.kernel)


def compile_bytecode() -> None:
    for module in pkgutil.walk_packages(aenv_cli.__path__, "aenv_cli.", onerror=lambda _: None):
        if not module.name.endswith("__main__"):
            with contextlib.suppress(Exception):  # The command reports it, if it needs the module.
                importlib.import_module(module.name)
    for name in ("aenv_cli", *LAZY_PACKAGES.split()):
        if spec := importlib.util.find_spec(name):
            for folder in spec.submodule_search_locations or ():
                compileall.compile_dir(folder, quiet=2)


if __name__ == "__main__":
    try:
        prepare_kernel(Path(sys.argv[1]))
    except AenvError as error:
        sys.exit(f"lab: {error}; {error.hint}")
    compile_bytecode()
