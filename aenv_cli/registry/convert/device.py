"""The disk that libext2fs sees: an `io_manager` over a chain of layers, behind a block cache."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_long, c_uint64, c_void_p
from typing import Protocol

from aenv_cli.errors import CorruptData
from aenv_cli.registry.convert.libext2fs import MAGIC_IO_CHANNEL, MAGIC_IO_MANAGER, UNIMPLEMENTED, guarded

BLOCK = 4096
ZERO_BLOCK = bytes(BLOCK)
_CACHED_BLOCKS = 1024
_RUN_BYTES = 1 << 20


class Disk(Protocol):
    @property
    def size(self) -> int: ...
    def read_at(self, offset: int, length: int, /) -> bytes: ...
    def write_at(self, offset: int, data: bytes, /) -> object: ...
    def trim(self, offset: int, length: int, /) -> object: ...


class Device:
    """libext2fs rewrites a whole block for each inode, and files are small: both are gathered here."""

    def __init__(self, disk: Disk) -> None:
        self.disk = disk
        # Each block as the disk has it, and as it is now.
        self._cache: dict[int, tuple[bytes, bytearray]] = {}
        self._run_start = 0
        self._run = bytearray()

    def read(self, offset: int, length: int) -> bytes:
        block, skip = divmod(offset, BLOCK)
        if skip + length <= BLOCK:
            return bytes(self._block(block)[skip : skip + length])
        blocks = range(block, -(-(offset + length) // BLOCK))
        return b"".join(self._block(number) for number in blocks)[skip : skip + length]

    def write(self, offset: int, data: bytes) -> None:
        while data:
            block, skip = divmod(offset, BLOCK)
            part, data = data[: BLOCK - skip], data[BLOCK - skip :]
            self._block(block)[skip : skip + len(part)] = part
            offset += len(part)

    def write_data(self, block: int, data: bytes) -> None:
        """Write whole blocks of a file, past the cache."""
        for number in range(block, block + len(data) // BLOCK):
            self._cache.pop(number, None)
        if block * BLOCK != self._run_start + len(self._run) or len(self._run) >= _RUN_BYTES:
            self._write_run()
            self._run_start = block * BLOCK
        self._run += data

    def flush(self) -> None:
        """Write the blocks that really changed, so that a layer holds no copies of the one below."""
        cache, self._cache = self._cache, {}
        for block, (stored, current) in sorted(cache.items()):
            if current != stored:
                self.write_data(block, bytes(current))
        self._write_run()

    def _block(self, block: int) -> bytearray:
        if block not in self._cache:
            if (block + 1) * BLOCK > self.disk.size:
                raise CorruptData("the file system points past the end of its disk")
            if len(self._cache) >= _CACHED_BLOCKS:
                self.flush()
            if 0 <= block * BLOCK - self._run_start < len(self._run):
                self._write_run()
            stored = self.disk.read_at(block * BLOCK, BLOCK)
            self._cache[block] = stored, bytearray(stored)
        return self._cache[block][1]

    def _write_run(self) -> None:
        if self._run:
            self.disk.write_at(self._run_start, bytes(self._run))
            self._run.clear()


class _Channel(Structure):
    _fields_ = (
        ("magic", c_long),
        ("manager", c_void_p),
        ("name", c_char_p),
        ("block_size", c_int),
        ("error_handlers", c_void_p * 2),
        ("refcount", c_int),
        ("flags", c_int),
        ("rest", c_long * 32),
    )


_Open = CFUNCTYPE(c_long, c_char_p, c_int, POINTER(c_void_p))
_Notify = CFUNCTYPE(c_long, c_void_p)
_SetBlockSize = CFUNCTYPE(c_long, c_void_p, c_int)
_Transfer = CFUNCTYPE(c_long, c_void_p, c_uint64, c_int, c_void_p)


class _Manager(Structure):
    _fields_ = (
        ("magic", c_long),
        ("name", c_char_p),
        ("open", _Open),
        ("close", _Notify),
        ("set_blksize", _SetBlockSize),
        ("read_blk", _Transfer),
        ("write_blk", _Transfer),
        ("flush", _Notify),
        ("write_byte", c_void_p),
        ("set_option", _Notify),
        ("get_stats", c_void_p),
        ("read_blk64", _Transfer),
        ("write_blk64", _Transfer),
        ("rest", c_long * 32),
    )


class IoManager:
    """The C face of a Device. It must live as long as the file system that was opened on it."""

    def __init__(self, device: Device) -> None:
        self._device = device
        read, write = _Transfer(guarded(self._read)), _Transfer(guarded(self._write))
        nothing = _Notify(lambda channel: 0)
        self._manager = _Manager(
            magic=MAGIC_IO_MANAGER,
            name=b"aenv",
            open=_Open(guarded(self._open)),
            close=nothing,
            set_blksize=_SetBlockSize(guarded(self._set_block_size)),
            read_blk=read,
            write_blk=write,
            flush=nothing,
            set_option=_Notify(lambda channel: UNIMPLEMENTED),
            read_blk64=read,
            write_blk64=write,
        )
        self.address = ctypes.addressof(self._manager)
        self._channel = _Channel(MAGIC_IO_CHANNEL, self.address, b"aenv", block_size=1024, refcount=1)

    def _open(self, name: bytes, flags: int, channel: "ctypes._Pointer[c_void_p]") -> None:
        channel[0] = ctypes.addressof(self._channel)

    def _set_block_size(self, channel: int, size: int) -> None:
        self._channel.block_size = size

    def _span(self, block: int, count: int) -> tuple[int, int]:
        # A negative count is a number of bytes.
        size = self._channel.block_size
        return block * size, count * size if count > 0 else -count

    def _read(self, channel: int, block: int, count: int, buffer: int) -> None:
        offset, length = self._span(block, count)
        ctypes.memmove(buffer, self._device.read(offset, length), length)

    def _write(self, channel: int, block: int, count: int, buffer: int) -> None:
        offset, length = self._span(block, count)
        self._device.write(offset, ctypes.string_at(buffer, length))
