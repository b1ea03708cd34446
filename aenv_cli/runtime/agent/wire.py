"""The wire format. guest/protocol.h is its other half, and docs/guest.md explains it."""

import struct
from enum import IntEnum
from typing import NamedTuple

from aenv_cli.errors import InvalidInput
from aenv_cli.runtime.agent.errors import nonsense

# Older agents and hosts must go on working with newer ones, so it stays. The protocol grows through `Op`.
VERSION = 1
MAX_REQUEST = 2 << 20
MAX_DATA = 64 << 10
WINDOW = 256 << 10
OUTPUT_FRAME_COST = 64
ACK_EVERY = 128 << 10
NO_VALUE = 0xFFFF_FFFF
POSITION_MASK = 0xFFFF_FFFF

HELLO_START = b"\xa5\xffaenv hello\x00\xc3\xff\xa5"
HELLO_END = b"\xa6\xffaenv ready\x00\xc4\xff\xa6"
TRAILER = b"\xf1\xe2\xd3\xb4"

IDENTITY = struct.Struct("<Q32s72s")
HELLO = struct.Struct(f"<16s16sQHHI{IDENTITY.size}s16s")
HELLO_RESUME, HELLO_IDENTITY, HELLO_OPERATIONS, HELLO_FOLDERS = 1, 2, 4, 8
# What follows the nonce in a welcome: version, status, the agent's last operation, bytes received.
WELCOME = struct.Struct("<HBBI")
HEADER = struct.Struct("<IIIHH")
FRAME_OVERHEAD = HEADER.size + len(TRAILER)
SPAWN_STDIN, SPAWN_PTY, STARTED_EXITED = 1, 2, 4
START_MERGED, START_LOSSLESS, START_UNTIL_EOF = 1, 2, 4
FOLLOW_FROM_UNREAD, FOLLOW_FROM_POSITION, FOLLOW_FROM_HINT = 0, 1, 2
EXIT_TIMED_OUT, EXIT_OUT_OF_MEMORY, EXIT_NEW_SHELL, EXIT_SHELL_LOST = 1, 2, 4, 8
# What the guest keeps of a command's ID, of its title and of its tag.
MAX_NAME = 1024
MAX_POSITION = 1 << 62
# The bits of a wait status that hold the fatal signal.
SIGNAL_MASK = 0x7F


class Type(IntEnum):
    ACK = 1
    DATA = 2
    EOF = 3
    CREDIT = 4
    OPEN = 5
    CLOSE = 6
    SIGNAL = 7
    RESIZE = 8
    BYE = 9
    STARTED = 10
    INPUT_CLOSED = 11
    EXIT = 12
    END = 13


class Op(IntEnum):
    """A new operation goes at the end, here and in guest/requests.c. One that exists never changes."""

    PING = 1
    SETUP = 2
    REFRESH = 3
    SPAWN = 4
    ATTACH = 5
    PROCESSES = 6
    DIAL = 7
    SYNC = 8
    DROP_CACHES = 9
    METRICS = 10
    USER = 11
    STAT = 12
    LIST = 13
    MKDIR = 14
    RENAME = 15
    REMOVE = 16
    SYMLINK = 17
    CHANGE = 18
    SET_XATTR = 19
    REMOVE_XATTR = 20
    READ = 21
    WRITE = 22
    WATCH = 23
    INODES = 24
    LINK = 25
    MKNOD = 26
    MOUNT = 27
    UNMOUNT = 28
    START = 29
    FOLLOW = 30
    COMMANDS = 31
    MARK_READ = 32
    END_PROCESSES = 33
    MOUNT_TABLE = 34
    UNLOCK = 35
    STEP = 36
    SHELLS = 37
    CLOSE_SHELL = 38
    CONFINE = 39
    WRITE_BATCH = 40
    READ_BATCH = 41
    MEMORY = 42
    KEEP_CACHE = 43
    TRIM_CACHE = 44
    PRIVATE_ADDRESSES = 45
    FOLDERS = 46
    MOUNT_VOLUME = 47
    FLUSH_VOLUME = 48


# The agents of aenv 0.1 have the operations up to this one, and leave that field of the welcome at 0.
LAST_BASIC_OP = Op.WATCH

_FROM_GUEST = frozenset(Type) - {Type.OPEN, Type.CLOSE, Type.SIGNAL, Type.RESIZE, Type.BYE}


class Frame(NamedTuple):
    channel: int
    received: int
    type: int
    detail: int
    payload: bytes


def encode_frame(frame: Frame) -> bytes:
    header = HEADER.pack(len(frame.payload), frame.channel, frame.received, frame.type, frame.detail)
    return b"".join((header, frame.payload, TRAILER))


def take_frame(buffer: bytearray) -> Frame | None:
    """Remove the guest's first frame from `buffer`, if all of it is there."""
    if len(buffer) < HEADER.size:
        return None
    size, channel, received, kind, detail = HEADER.unpack_from(buffer)
    if size > MAX_DATA or kind not in _FROM_GUEST:
        raise nonsense("something that is not a frame")
    end = HEADER.size + size
    if len(buffer) < end + len(TRAILER):
        return None
    if not buffer.startswith(TRAILER, end):
        raise nonsense("a frame with a wrong end")
    payload = bytes(memoryview(buffer)[HEADER.size : end])
    del buffer[: end + len(TRAILER)]
    return Frame(channel, received, kind, detail, payload)


def pack(*fields: int | str) -> bytes:
    """Encode numbers as 32 bits, and text as UTF-8 (or the bytes it escapes) with a NUL at its end."""
    return b"".join(_pack_text(field) if isinstance(field, str) else _pack_number(field) for field in fields)


def _pack_number(number: int) -> bytes:
    if not 0 <= number <= NO_VALUE:
        raise InvalidInput(f"{number} is out of range", hint=f"give a number from 0 to {NO_VALUE}")
    return number.to_bytes(4, "little")


def _pack_text(text: str) -> bytes:
    if "\0" in text:
        raise InvalidInput(f"{text[:80]!r} holds a NUL character", hint="no path or argument can hold one")
    try:
        return text.encode(errors="surrogateescape") + b"\0"
    except UnicodeEncodeError:
        raise InvalidInput(f"{text[:80]!r} is not valid Unicode", hint="send it as UTF-8") from None


class Reader:
    """Takes the fields of a guest's answer, in order."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def __bool__(self) -> bool:
        return self._position < len(self._data)

    def take(self, size: int) -> bytes:
        if self._position + size > len(self._data):
            raise nonsense("an answer that is cut short")
        self._position += size
        return self._data[self._position - size : self._position]

    def u32(self) -> int:
        return int.from_bytes(self.take(4), "little")

    def i64(self) -> int:
        return int.from_bytes(self.take(8), "little", signed=True)

    def text(self) -> str:
        end = self._data.find(0, self._position)
        if end < 0:
            raise nonsense("an answer that is cut short")
        return self.take(end + 1 - self._position)[:-1].decode(errors="surrogateescape")

    def texts(self) -> list[str]:
        return [self.text() for _ in range(self.u32())]
