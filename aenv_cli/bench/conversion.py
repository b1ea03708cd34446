"""Converting a plain image to a disk, against copying and unpacking it with skopeo and umoci."""

import io
import os
import shutil
import subprocess
import tarfile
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


def _image_of(layout: Layout, layers: int, files: int) -> str:
    """Small files, half of them in one folder and half in folders of a hundred."""
    blobs = []
    for layer in range(layers):
        with tarfile.open(path := layout.folder / "files.tar", "w") as tar:
            for number in range(layer * files, (layer + 1) * files):
                entry = tarfile.TarInfo(f"{'all' if number % 2 else number // 200}/file-{number}")
                entry.size = 1000
                tar.addfile(entry, io.BytesIO(b"%1000d" % number))
        blobs.append(layout.add_tar(path))
    return layout.image(f"{layers}-{files}", blobs)


def _growth_rows(rig: Rig, layout: Layout) -> list[Row]:
    layers, files = (2, 100) if rig.quick else (20, 20_000)
    cases = {
        f"{10 * files:,} files": ((1, 10 * files), (1, files)),
        f"{10 * layers} layers": ((10 * layers, files // layers), (layers, files // layers)),
    }
    rows = []
    for words, sizes in cases.items():
        large, small = (_image_of(layout, *size) for size in sizes)
        samples: dict[str, list[float]] = {large: [], small: []}
        # The short one runs on both sides of the long one, since the host's speed drifts.
        for source in (large, small) if rig.quick else (small, large, small):
            with tempfile.TemporaryDirectory(dir=layout.folder) as folder:
                os.sync()
                with timed(samples[source]):
                    _convert(source, Path(folder))
        many, usual = samples.values()
        rows.append(Row(f"Convert {words}", "ms", many, "a tenth of them", usual, at_most=12))
    return rows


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
        growth = _growth_rows(rig, layout)
    target = 1 if theirs else None
    return [
        Row(f"Convert a {size / 1e6:.0f} MB image", "ms", ours, "skopeo and umoci", theirs, at_most=target),
        Row("Memory to convert 4 times that", "MB", [most], "that image", [least], at_most=1.3),
        *growth,
    ]
