"""Which runs of layers have been merged into one."""

from collections.abc import Callable

from aenv_cli.registry.manifest import Manifest, Volume

Run = tuple[str, ...]


def replace_run(volume: Volume, run: Run, merged: str) -> Volume:
    if run[0] in volume.layers:
        start = volume.layers.index(run[0])
        if volume.layers[start : start + len(run)] == run:
            return Volume(
                size=volume.size, layers=(*volume.layers[:start], merged, *volume.layers[start + len(run) :])
            )
    return volume


def map_volumes(manifest: Manifest, change: Callable[[Volume], Volume]) -> Manifest:
    frozen = manifest.frozen
    return manifest.model_copy(
        update={
            "disk": change(manifest.disk),
            "drives": tuple(
                drive.model_copy(update={"volume": change(drive.volume)}) for drive in manifest.drives
            ),
            "frozen": frozen and frozen.model_copy(update={"memory": change(frozen.memory)}),
        }
    )


class Merges:
    """A running machine goes on with the layers that it has, and its next snapshot takes the merged ones."""

    def __init__(self) -> None:
        self._done: list[tuple[Run, str]] = []

    def add(self, run: Run, merged: str) -> None:
        self._done.append((run, merged))

    def apply(self, volume: Volume) -> Volume:
        for run, merged in self._done:
            volume = replace_run(volume, run, merged)
        return volume
