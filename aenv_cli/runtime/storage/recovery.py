"""Where writable layers live, and how they are saved after their process died.

Each storage process has a folder under `LAYERS/writable`, which it keeps locked. For each disk that
holds `ID.json`, a `DiskRecord`, and from the first write until the seal the layer `ID.rw`.
"""

import fcntl
import logging
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from aenv_cli.errors import AenvError, CorruptData, Incompatible
from aenv_cli.files import bytes_on_disk, write_atomically, write_small
from aenv_cli.overlaybd import WritableLayer
from aenv_cli.overlaybd.source import file_errors
from aenv_cli.registry.layers import LayerStore
from aenv_cli.registry.manifest import LayerChain, LayerId, Record

log = logging.getLogger(__name__)
_FOLDER = "writable"


class DiskRecord(Record):
    version: Literal[1] = 1
    name: str
    # The sealed layers.
    volume: LayerChain
    # The ID of the writable layer on top of them.
    top: LayerId


class Workspace:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def layer_path(self, record: DiskRecord) -> Path:
        return self._folder / f"{record.top}.rw"

    def save(self, record: DiskRecord, *, replacing: DiskRecord | None = None) -> None:
        path, data = self._record_path(record), record.model_dump_json().encode()
        with file_errors(f"record disk {record.name!r}"):
            if replacing and replacing.top == record.top:
                write_atomically(Path(path), data)
                return
            # No layer is made before this returns, so a record that a crash cut short stands for nothing.
            try:
                write_small(path, data, os.O_CREAT | os.O_TRUNC)
            except OSError:
                self.forget(record)
                raise
            if replacing:
                self.forget(replacing)

    def forget(self, record: DiskRecord) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._record_path(record))

    def records(self) -> list[DiskRecord]:
        """Return the whole records. A crash can leave two of one disk: the one to use comes last."""
        records = []
        for path in self._folder.glob("*.json"):
            try:
                records.append(DiskRecord.model_validate_json(path.read_bytes()))
            except FileNotFoundError:  # A live process has just replaced it.
                continue
            except ValidationError as error:
                if any(problem["loc"] == ("version",) for problem in error.errors()):
                    raise Incompatible(f"a newer aenv wrote {path}", hint="upgrade aenv") from None
        return sorted(records, key=lambda record: len(record.volume.layers))

    def _record_path(self, record: DiskRecord) -> str:
        return f"{self._folder}/{record.top}.json"


@contextmanager
def _locked(folder: Path, *, wait: bool) -> Iterator[None]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(fd)


@contextmanager
def own_workspace(layers_dir: Path) -> Iterator[Workspace]:
    root = layers_dir / _FOLDER
    root.mkdir(mode=0o700, exist_ok=True)
    folder = root / f"{time.time_ns():020}"
    # `recover_disks` passes over a hidden name, so it never finds a live folder unlocked.
    hidden = folder.with_name(f".{folder.name}")
    hidden.mkdir(mode=0o700)
    with _locked(hidden, wait=True):
        hidden.rename(folder)
        try:
            yield Workspace(folder)
        finally:
            with suppress(OSError):
                folder.rmdir()


def layers_by_disk(layers_dir: Path) -> dict[str, set[str]]:
    """Return what the writable disks of any storage process, live or dead, are made of, by their names."""
    layers: dict[str, set[str]] = {}
    for folder in (layers_dir / _FOLDER).glob("[0-9]*"):
        for record in Workspace(folder).records():
            layers.setdefault(record.name, set()).update(record.volume.layers, [record.top])
    return layers


def layers_of_disks(layers_dir: Path) -> set[str]:
    return set().union(*layers_by_disk(layers_dir).values())


def written_bytes(layers_dir: Path) -> dict[str, int]:
    """Return what each disk's writable layer takes, by attachment name."""
    workspaces = map(Workspace, (layers_dir / _FOLDER).glob("[0-9]*"))
    return {disk.name: bytes_on_disk(one.layer_path(disk)) for one in workspaces for disk in one.records()}


def recover_disks(layers_dir: Path) -> dict[str, LayerChain]:
    """Seal the writable layers of dead storage processes, and return each disk by attachment name.

    A live process's disks are left alone. Each disk is returned once. Those that cannot be sealed
    now, for lack of space, are kept for the next call.
    """
    store = LayerStore(layers_dir)
    disks = {}
    for folder in sorted((layers_dir / _FOLDER).glob("[0-9]*")):
        try:
            with _locked(folder, wait=False):
                workspace = Workspace(folder)
                found = {record.name: _recover(record, workspace, store) for record in workspace.records()}
                shutil.rmtree(folder)
                disks.update(found)
        except (BlockingIOError, FileNotFoundError):
            continue
        except AenvError as error:
            log.warning("cannot recover the disks in %s: %s", folder, error)
    return disks


def _recover(record: DiskRecord, workspace: Workspace, store: LayerStore) -> LayerChain:
    path, sealed = workspace.layer_path(record), store.path(record.top)
    if path.exists():
        # A layer without a header was still being created.
        with suppress(CorruptData), closing(WritableLayer.recover(path)) as layer:
            if not layer.is_empty:
                layer.seal(sealed)
    if not sealed.exists():
        return record.volume
    return LayerChain(size=record.volume.size, layers=(*record.volume.layers, record.top))
