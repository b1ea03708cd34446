"""The first command on a host that has never seen the image, from a store behind a slow link."""

import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

from aenv_cli.bench.images import Layout
from aenv_cli.bench.report import Row, timed
from aenv_cli.bench.rig import Rig
from aenv_cli.bench.slowstore import BUCKET, slow_store
from aenv_cli.registry.layers import LayerStore
from aenv_cli.runtime.templates.builtin import BUILTINS

COMMAND = "python3 -c 1"
LATENCY = 0.02
BYTES_PER_SECOND = 100e6 / 8


def _publish(rig: Rig, scratch: Path, store: Path) -> int:
    """Push Debian with Python at three sizes. Return the stored bytes of the smallest one's disk."""
    layout = Layout(scratch / "images")
    system = layout.add_tar(*BUILTINS["base"]().layers)
    sizes = (8 << 20, 8 << 20) if rig.quick else (10**9 - system.size, 10 * system.size - 10**9)
    layers = [system, *(layout.add_filler(seed, size) for seed, size in enumerate(sizes))]
    with rig.node() as node:
        for depth, name in enumerate(("small", "medium", "large"), 1):
            node.client.pull(layout.image(name, layers[:depth]), name=name)
        shutil.rmtree(layout.folder)
        node.client.push("medium", f"file://{store}/default")
        node.client.push("medium", f"file://{store}/plain", prefetch=False)
        for name in ("small", "medium", "large"):
            node.client.push(name, f"file://{store}/{name}", prefetch_cmd=COMMAND)
        copies = LayerStore(node.home.layers).copies
        return sum(copies(layer)[0].size for layer in node.manifest("small").disk.layers)


def run(rig: Rig) -> list[Row]:
    times: defaultdict[str, list[float]] = defaultdict(list)
    fetched: defaultdict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=rig.folder) as scratch:
        rig.say("Making and pushing images of Debian with Python")
        stored = _publish(rig, Path(scratch), store := Path(scratch) / "store")
        with slow_store(store, latency=LATENCY, bytes_per_second=BYTES_PER_SECOND) as link:

            def first_command(name: str, *, eager: bool = False) -> None:
                with rig.node() as node:
                    node.client.collect()  # It starts the node and its storage process.
                    link.sent_bytes = 0
                    with timed(times[label := "eager" if eager else name]):
                        node.start(node.client.pull(f"{BUCKET}/{name}", eager=eager).id).exec(
                            COMMAND, check=True
                        )
                    fetched[label].append(link.sent_bytes / 1e6)

            rig.say("Starting each on fresh homes, behind 20 ms and 100 Mbit/s")
            for _ in rig.rounds(3):
                for name in ("small", "medium", "large"):
                    first_command(name)
            first_command("default")
            first_command("plain")
            first_command("medium", eager=True)
    ours, size = times["medium"], "" if rig.quick else ", 1 GB image"
    return [
        Row("First Python, 10 times the image", "ms", times["large"], "250 MB", times["small"], at_most=1.3),
        Row(f"First Python{size}", "ms", ours, "--eager", times["eager"], "faster", at_least=5),
        Row(f"First Python{size}", "ms", ours, "--no-prefetch", times["plain"], "faster", at_least=3),
        Row(
            "The same without --prefetch-cmd",
            "ms",
            times["default"],
            "--no-prefetch",
            times["plain"],
            "faster",
        ),
        Row(
            "Fetched for it, with memory",
            "MB",
            fetched["small"],
            "the disk's layers",
            [stored / 1e6],
            at_most=0.2,
        ),
    ]
