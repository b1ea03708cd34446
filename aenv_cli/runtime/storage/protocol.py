"""What the node and the storage process say to each other: one JSON object a line.

A request is {"id", "method", "arguments"}. Its reply has the same "id", and "result" or "error".
Replies come in any order, but requests that name one attachment run in the order sent.
The argument "volume" is a layer chain.
The process also sends notices, which have no "id": {"retired": PATHS} and {"cached": PATHS}.
"""

import json
from pathlib import Path
from typing import Any, Literal

from aenv_cli import __version__
from aenv_cli.errors import AenvError, error_class
from aenv_cli.registry.manifest import Record

# An upgraded node goes on with the process that it finds, so a new method or argument keeps this number.
VERSION = 1
# Tells that process from one that the node would start itself.
INSTALLATION = f"{__version__} {Path(__file__).resolve().parent}"
MAX_LINE_BYTES = 16 << 20
SOCKET_NAME = "storage.sock"
MOUNT_NAME = "volumes"
UBLK_HINT = "set AENV_BLOCK_DEVICE to auto or fuse"

Message = dict[str, Any]
BlockDeviceKind = Literal["auto", "fuse", "ublk"]


class Options(Record):
    """The process's one argument, as JSON."""

    run_dir: Path
    layers_dir: Path
    cache_dir: Path
    remotes_dir: Path
    cache_bytes: int


class Stats(Record):
    cache_bytes: int
    cache_limit: int
    # From registries and stores, since the process started.
    fetched_bytes: int
    requests: int
    # From and to the other nodes of a cluster, decompressed.
    received_bytes: int = 0
    served_bytes: int = 0
    resting_peers: int = 0


class Outage(Record):
    """Why a read waits for a store, or has failed. The cause names the store."""

    cause: str
    hint: str | None
    # Since the wait began, or since the failure.
    seconds: float


def _plain(value: object) -> object:
    return value.model_dump() if isinstance(value, Record) else str(value)


_encoder = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_plain)


def encode(message: Message) -> bytes:
    return _encoder.encode(message).encode() + b"\n"


def failure(error: AenvError) -> Message:
    return {"error": {"code": error.code, "message": error.message, "hint": error.hint}}


def result_of(reply: Message) -> Any:
    if error := reply.get("error"):
        raise error_class(error["code"])(error["message"], hint=error["hint"])
    return reply["result"]
