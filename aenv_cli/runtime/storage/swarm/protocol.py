"""What storage processes say to each other, by way of the asked one's node.

A request is one JSON object. Its reply is a line of JSON, and then the data of the blocks that it names.
A **region** is 256 neighbouring blocks of a blob, and a set of its blocks is a bit mask.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, TypeAdapter

from aenv_cli.registry.manifest import LayerId, Record
from aenv_cli.runtime.storage.cache import BLOCK, Cache

SWARM_SOCKET = "swarm.sock"
REGION_BLOCKS = 256
MAX_REQUEST_BYTES = 4 << 20
MAX_REPLY_BYTES = (REGION_BLOCKS + 1) * BLOCK
# A peer holds a request this long for blocks that it is still fetching, and then says so.
HOLD_SECONDS = 0.5
# It adds so many of the blocks that a request names as `welcome`.
EXTRA_BLOCKS = 32

Blocks = Annotated[int, Field(ge=0, lt=1 << REGION_BLOCKS)]


class Region(NamedTuple):
    # The blob's, in the cache.
    key: str
    number: NonNegativeInt

    @property
    def first_block(self) -> int:
        return self.number * REGION_BLOCKS

    def extent(self, run: range, size: int) -> tuple[int, int]:
        """Return the offset and length of some of its blocks, in a blob of that size."""
        offset = (self.first_block + run.start) * BLOCK
        return offset, max(0, min(len(run) * BLOCK, size - offset))

    def cached(self, cache: Cache, blocks: int) -> int:
        """Return those of the blocks that the cache has."""
        key, first = self.key, self.first_block
        return sum(1 << n for run in runs(blocks) for n in run if cache.has(key, first + n))


def mask(run: range) -> int:
    return (1 << len(run)) - 1 << run.start


def runs(blocks: int) -> Iterator[range]:
    return (range(*run.span()) for run in re.finditer("1+", f"{blocks:b}"[::-1]))


class Peer(Record):
    url: str
    # What that node demands of the others.
    headers: dict[str, str]
    # Changes when it joins again, after which it may have forgotten what it tracked.
    revision: int = 0


class Roster(Record):
    """What a node tells its storage process of the cluster."""

    node: str = ""
    # Blobs elsewhere are not shared, as whoever can write there could forge their hashes.
    store: str = ""
    # The other live members.
    peers: dict[str, Peer] = {}
    # A file with the authority that signs their certificates. The system's by default.
    authority: str = ""


class _Request(Record):
    version: Literal[1] = 1


class Locate(_Request):
    """Asks a region's tracker who has these blocks, and tells it that `node` soon will."""

    verb: Literal["locate"] = "locate"
    node: str
    region: Region
    blocks: Blocks
    # The answer to the first try, if this is a later one.
    ticket: NonNegativeInt = 0
    # The node that the last try named, which does not have these blocks.
    lacking: str = ""
    avoid: tuple[str, ...] = ()


class Announce(_Request):
    """Tells a tracker that is new to these regions what `node` has of them."""

    verb: Literal["announce"] = "announce"
    node: str
    held: list[tuple[Region, Blocks]]


class Read(_Request):
    verb: Literal["read"] = "read"
    region: Region
    blocks: Blocks
    # Others that the asker lacks. What a peer has cached, its guests have read, and the asker's soon will.
    welcome: Blocks = 0
    # Of the blob.
    size: NonNegativeInt
    # The peer waits only for blocks that it is fetching with a lower ticket, so waits form no circle.
    ticket: NonNegativeInt = 0
    # Given where the blob is this layer's export, and the peer may have the layer's own file.
    layer: LayerId | None = None


Request = Locate | Announce | Read
REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="verb")])


class Reply(Record):
    is_busy: bool = False
    # To `Locate`. Blocks without a source are for the asker to fetch.
    ticket: NonNegativeInt = 0
    sources: dict[str, Blocks] = {}
    # To `Read`: the blocks that follow, those that are worth asking for again, and how long it was held.
    sent: Blocks = 0
    pending: Blocks = 0
    held_seconds: float = 0

    def line(self) -> bytes:
        return self.model_dump_json(exclude_defaults=True).encode() + b"\n"
