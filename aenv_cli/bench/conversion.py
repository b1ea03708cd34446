"""Converting a plain image to a disk, against copying and unpacking it with skopeo and umoci."""

import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil

from aenv_cli.bench.images import Layout
from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import Rig
from aenv_cli.errors import AenvError
from aenv_cli.registry.access import Access
from aenv_cli.registry.images import pull_image
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.remote import Remotes
from aenv_cli.runtime.templates.builtin import BUILTINS

_TOOL_SECONDS = 600


def _convert(source: str, folder: Path) -> None:
    with LayerStore(folder / "layers").lease() as lease:
        pull_image(
            source, lease, Access(local_paths=True), disk_size=64 << 30, remotes=Remotes(folder / "remotes")
        )


def _unpack(source: str, folder: Path) -> None:
    rootless = ["--rootless"] if os.geteuid() else []
    for argv in (
        ["skopeo", "--insecure-policy", "copy", "--quiet", source, f"oci:{folder}/copy:image"],
        ["umoci", "unpack", *rootless, "--image", f"{folder}/copy:image", f"{folder}/bundle"],
    ):
        done = subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=_TOOL_SECONDS)
        if done.returncode:
            raise AenvError(f"{argv[0]} failed: {' '.join(done.stderr.split())[-300:]}")


def _peak_megabytes(source: str, parent: Path) -> float:
    """Return the most memory that a conversion's workers held, with what this process gained."""
    us = psutil.Process()
    before, peak, others = us.memory_info().rss, 0, set(us.children(recursive=True))
    with tempfile.TemporaryDirectory(dir=parent) as folder, ThreadPoolExecutor(1) as pool:
        conversion = pool.submit(_convert, source, Path(folder))
        while wait([conversion], 0.05).not_done:
            with suppress(psutil.Error):
                # Between its fork and its exec a child shows all of our memory as its own.
                workers = [
                    one for one in set(us.children(recursive=True)) - others if one.cmdline() != us.cmdline()
                ]
                gained = max(0, us.memory_info().rss - before)
                peak = max(peak, gained + sum(worker.memory_info().rss for worker in workers))
        conversion.result()
    return peak / 1e6


def run(rig: Rig) -> list[Row]:
    ours: list[float] = []
    theirs: list[float] = []
    contenders = [(_convert, ours), (_unpack, theirs)]
    if not (shutil.which("skopeo") and shutil.which("umoci")):
        rig.say("Install skopeo and umoci for the baseline of conversion.")
        del contenders[1]
    with tempfile.TemporaryDirectory(dir=rig.folder) as scratch:
        layout = Layout(Path(scratch) / "images")
        (tar,) = BUILTINS["tiny" if rig.quick else "base"]().layers
        size = tar.stat().st_size
        small = layout.image("small", [system := layout.add_tar(tar, compressed=True)])
        large = layout.image("large", [system, layout.add_filler(0, 3 * size)])
        for _ in rig.rounds(3):
            for work, samples in contenders:
                with tempfile.TemporaryDirectory(dir=scratch) as folder:
                    os.sync()
                    with timed(samples):
                        work(small, Path(folder))
        least, most = (_peak_megabytes(source, Path(scratch)) for source in (small, large))
    target = 1 if theirs else None
    return [
        Row(f"Convert a {size / 1e6:.0f} MB image", "ms", ours, "skopeo and umoci", theirs, at_most=target),
        Row("Memory to convert 4 times that", "MB", [most], "that image", [least], at_most=1.3),
    ]
