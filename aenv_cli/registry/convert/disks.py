"""The node's side of conversion: each step adds one layer to a disk, and is done once."""

import os
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal

from aenv_cli.errors import AenvError, CorruptData, InvalidInput, LimitExceeded
from aenv_cli.files import sync_path
from aenv_cli.overlaybd import Layer
from aenv_cli.overlaybd.source import file_error
from aenv_cli.registry.convert.blob import plain_tar
from aenv_cli.registry.convert.device import BLOCK
from aenv_cli.registry.convert.launch import run_worker, scratch_folder
from aenv_cli.registry.convert.limits import MAX_DISK_BYTES, MIN_DISK_BYTES
from aenv_cli.registry.convert.records import Step
from aenv_cli.registry.layers import Lease
from aenv_cli.registry.manifest import LayerChain, Record

_SEALED, _OUTPUT = "sealed", "output"


class Change(Record):
    # Bytes that are not UTF-8 appear as \xNN.
    path: str
    kind: Literal["added", "changed", "removed"]


def empty_disk(lease: Lease, size: int, project: str = "") -> LayerChain:
    """Return a disk of one layer, which holds an empty ext4 file system.

    A conversion is found by the layers below it and by a digest that an image only claims. So a project's
    images begin with a layer of their own, and knowing a private layer's digest yields nothing.
    """
    with _doing("make an empty disk"):
        recipe = f"format for {project}" if project else "format"
        return _take(Step(lease, LayerChain(size=_checked_size(size)), recipe), "format")


def find_converted(lease: Lease, below: LayerChain, diff_id: str) -> LayerChain | None:
    """Return what `convert_layer` would, if it is known. Its top layer may be remote."""
    return _unpacking(lease, below, diff_id).find()


def remember_converted(lease: Lease, below: LayerChain, diff_id: str, layer: str) -> None:
    """Record a layer that another host converted."""
    with _doing(f"record layer {layer}"):
        _unpacking(lease, below, diff_id).remember(layer)


def convert_layer(
    lease: Lease, below: LayerChain, diff_id: str, blob: Path, on_bytes: Callable[[int], None]
) -> LayerChain:
    """Put a tar (plain, gzip or zstd) on top of a disk whose layers have local files.

    `on_bytes` is told how much of the blob is read so far. What it raises ends the conversion.
    """

    def report(count: int) -> None:
        try:
            on_bytes(count)
        except Exception as error:
            raise _Cancelled(error) from error

    with _doing(f"convert layer {diff_id[:19]}"):
        # This thread decompresses and hashes while the worker writes ext4.
        archive = plain_tar(blob, diff_id, max_bytes=below.size, on_bytes=report)
        return _take(_unpacking(lease, below, diff_id), "unpack", archive, while_waiting=lambda: report(0))


def grow_disk(lease: Lease, disk: LayerChain, size: int) -> LayerChain:
    """Return the disk with a larger file system. Memory saved with the old disk does not fit it."""
    if size == disk.size:
        return disk
    with _doing(f"resize the disk from {disk.size >> 20:,} to {size >> 20:,} MiB"):
        if size < disk.size:
            raise InvalidInput("a disk cannot shrink", hint=f"ask for {disk.size >> 20:,} MiB or more")
        return _take(Step(lease, LayerChain(size=_checked_size(size), layers=disk.layers), "grow"), "grow")


def diff_disks(lease: Lease, a: LayerChain, b: LayerChain) -> list[Change]:
    """List what differs in `b` from `a`, sorted by path. The layers of both must have local files."""
    if a == b:
        return []
    with _doing("compare the disks"), scratch_folder(lease.layers.root) as scratch:
        disks = [_describe(lease, disk, str(uuid.uuid4())) for disk in (a, b)]
        changes = run_worker(scratch, {"action": "compare", "disks": disks})
    return [Change(path=path, kind=kind) for path, kind in changes]


def patch_between(
    lease: Lease, a: LayerChain, b: LayerChain, folder: str, exclude: Sequence[str]
) -> BinaryIO:
    """Return an open file with the patch that makes `a`'s `folder` into `b`'s."""
    return read_disks(lease, "make a patch", "patch", (a, b), {"folder": folder, "exclude": list(exclude)})[1]


def read_disks(
    lease: Lease, what: str, action: str, chains: Sequence[LayerChain], options: Mapping[str, object]
) -> tuple[Any, BinaryIO]:
    """Return a worker's result and its output, a file without a name, which the caller closes."""
    with _doing(what), scratch_folder(lease.layers.root) as scratch, ExitStack() as on_failure:
        # Opened before the worker runs, which could put a link in its place.
        output = on_failure.enter_context(open(scratch / _OUTPUT, "x+b"))
        disks = [_describe(lease, disk, str(uuid.uuid4())) for disk in chains]
        result = run_worker(
            scratch, {"action": action, "disks": disks, "output": _OUTPUT, "options": options}
        )
        on_failure.pop_all()
    return result, output


class _Cancelled(Exception):
    """Carries a caller's own exception past the rewording of ours."""


@contextmanager
def _doing(action: str) -> Iterator[None]:
    try:
        yield
    except _Cancelled as cancelled:
        raise cancelled.args[0] from None
    except AenvError as error:
        raise type(error)(f"cannot {action}: {error.message}", hint=error.hint) from error
    except OSError as error:
        raise file_error(action, error) from error


def _unpacking(lease: Lease, below: LayerChain, diff_id: str) -> Step:
    return Step(lease, below, f"unpack {diff_id}")


def _checked_size(size: int) -> int:
    if size > MAX_DISK_BYTES:
        raise LimitExceeded(f"the size passes the limit of {MAX_DISK_BYTES >> 40} TiB")
    if size < MIN_DISK_BYTES or size % BLOCK:
        raise InvalidInput(f"the size must be at least {MIN_DISK_BYTES >> 20} MiB, and a multiple of 4 KiB")
    return size


def _describe(lease: Lease, disk: LayerChain, top: str) -> dict[str, object]:
    for layer in disk.layers:
        lease.hold(layer)
    paths = [str(lease.layers.path(layer).absolute()) for layer in disk.layers]
    return {"uuid": top, "size": disk.size, "layers": paths}


def _take(
    step: Step, action: str, stdin: Iterable[bytes] = (), while_waiting: Callable[[], None] = lambda: None
) -> LayerChain:
    lease, layer = step.lease, str(uuid.uuid4())
    with step.alone(while_waiting):
        if known := step.find():
            return known
        with scratch_folder(lease.layers.root) as scratch:
            job = {"action": action, "disks": [_describe(lease, step.below, layer)], "seal_as": _SEALED}
            run_worker(scratch, job, stdin)
            lease.hold(layer)
            _adopt(scratch / _SEALED, lease.layers.path(layer))
        return step.remember(layer)


def _adopt(sealed: Path, final: Path) -> None:
    # The worker made the file before it gave up its privileges, and could have swapped it since.
    status = sealed.lstat()
    if not stat.S_ISREG(status.st_mode) or (status.st_uid, status.st_nlink) != (os.geteuid(), 1):
        raise CorruptData("its worker process left no layer")
    Layer.open(sealed).close()
    sync_path(sealed)
    sealed.replace(final)
    sync_path(final.parent)
