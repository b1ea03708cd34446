"""A streaming tar reader that takes what Docker's takes.

`tarfile` does not serve for untrusted layers: it treats a corrupt header as the archive's end,
reads extended headers of any size into memory, and rounds times to floats.
"""

import re
import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import BinaryIO

from aenv_cli.errors import CorruptData, LimitExceeded, Unsupported
from aenv_cli.registry.convert.limits import MAX_ENTRIES, MAX_FILE_BYTES, MAX_HEADER_BYTES, MAX_TRAILING_BYTES

HARD_LINK = 0
CHUNK_BYTES = 1 << 20
_RECORD = 512
_END = bytes(_RECORD)
_HEADER = struct.Struct("100s8s8s8s12s12s8sc100s6s66x8s8s155s12x")
_KINDS = {
    b"\0": stat.S_IFREG,
    b"0": stat.S_IFREG,
    b"7": stat.S_IFREG,
    b"S": stat.S_IFREG,
    b"1": HARD_LINK,
    b"2": stat.S_IFLNK,
    b"3": stat.S_IFCHR,
    b"4": stat.S_IFBLK,
    b"5": stat.S_IFDIR,
    b"6": stat.S_IFIFO,
}
_GNU_LONG_FIELDS = {b"L": b"path", b"K": b"linkpath"}
_XATTR = b"SCHILY.xattr."
_SPARSE_MAP = b"GNU.sparse.map"
_PAX_TIME = re.compile(rb"(-?)(\d{1,19})(?:\.(\d{0,9})\d*)?")


@dataclass(slots=True)
class Entry:
    path: bytes
    # One of stat's S_IF* values, or HARD_LINK.
    kind: int
    permissions: int
    owner: tuple[int, int]
    modified_ns: int
    accessed_ns: int
    target: bytes = b""
    device: tuple[int, int] = (0, 0)
    xattrs: dict[bytes, bytes] = field(default_factory=dict)
    size: int = 0
    # The offset and length of each part of a file that the archive stores. The rest is zeros.
    regions: list[tuple[int, int]] = field(default_factory=list)


class TarReader:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._position = 0
        self._header_start = 0
        self._data_end = 0

    def __iter__(self) -> Iterator[Entry]:
        for _ in range(MAX_ENTRIES + 1):
            try:
                entry = self._next_entry()
            except ValueError as error:
                raise self._corrupt("has a malformed field") from error
            if entry is None:
                return self._skip_trailer()
            yield entry
        raise LimitExceeded(f"the archive passes the limit of {MAX_ENTRIES:,} entries")

    def content(self, entry: Entry) -> Iterator[tuple[int, bytes]]:
        """Yield the current entry's data, each piece with its offset in the file."""
        for offset, length in entry.regions:
            for at in range(offset, offset + length, CHUNK_BYTES):
                yield at, self._read(min(CHUNK_BYTES, offset + length - at))

    def _read(self, length: int) -> bytes:
        data = self._stream.read(length)
        self._position += len(data)
        if len(data) < length:
            raise CorruptData(f"the archive is cut short at byte {self._position:,}")
        return data

    def _read_header_part(self, length: int) -> bytes:
        if self._position + length - self._header_start > MAX_HEADER_BYTES:
            raise LimitExceeded(f"an entry's headers pass the limit of {MAX_HEADER_BYTES >> 20} MiB")
        return self._read(length)

    def _corrupt(self, problem: str) -> CorruptData:
        return CorruptData(f"the tar header at byte {self._header_start:,} {problem}")

    def _next_header(self) -> bytes | None:
        # Some builders leave out the last padding and the end marker.
        self._position += len(self._stream.read(-self._position % _RECORD))
        header = self._stream.read(_RECORD)
        self._position += len(header)
        if header == _END[: len(header)]:
            return None
        header += self._read(_RECORD - len(header))
        if not _checksum_matches(header):
            raise self._corrupt("is corrupt" if self._header_start else "is corrupt: this is no tar archive")
        return header

    def _skip_trailer(self) -> None:
        if any(self._stream.read(_RECORD)):
            raise self._corrupt("is blank, yet the archive goes on")
        trailing = 0
        while data := self._stream.read(CHUNK_BYTES):
            trailing += len(data)
            if trailing > MAX_TRAILING_BYTES:
                limit = MAX_TRAILING_BYTES >> 20
                raise LimitExceeded(f"the data after the archive's end passes the limit of {limit} MiB")

    def _next_entry(self) -> Entry | None:
        while self._position < self._data_end:
            self._read(min(CHUNK_BYTES, self._data_end - self._position))
        self._header_start = self._position + -self._position % _RECORD
        pax: dict[bytes, bytes] = {}
        while header := self._next_header():
            flag = header[156:157]
            if flag not in b"xgLK":
                return self._parse_entry(header, pax)
            body = self._read_header_part(_size(_number(header[124:136])))
            if flag == b"x":
                pax |= _pax_records(body)
            elif flag in _GNU_LONG_FIELDS:
                pax[_GNU_LONG_FIELDS[flag]] = _text(body)
        if pax:
            raise self._corrupt("belongs to no entry")
        return None

    def _parse_entry(self, header: bytes, pax: dict[bytes, bytes]) -> Entry:
        name, mode, uid, gid, size, mtime, _, flag, link, magic, major, minor, prefix = _HEADER.unpack(header)

        def number(key: bytes, fallback: bytes) -> int:
            return int(pax[key]) if pax.get(key) else _number(fallback)

        path = _text(name)
        if magic == b"ustar\0" and prefix[0]:
            path = _text(prefix) + b"/" + path
        path = pax.get(b"GNU.sparse.name") or pax.get(b"path") or path
        if flag not in _KINDS:
            raise Unsupported(f"the entry {shown(path)} has the unknown tar type {shown(flag)}")
        modified = _pax_time(pax[b"mtime"]) if pax.get(b"mtime") else _number(mtime) * 10**9
        entry = Entry(
            path=path,
            kind=stat.S_IFDIR if flag == b"\0" and path.endswith(b"/") else _KINDS[flag],
            permissions=_number(mode) & 0o7777,
            owner=(number(b"uid", uid), number(b"gid", gid)),
            modified_ns=modified,
            accessed_ns=_pax_time(pax[b"atime"]) if pax.get(b"atime") else modified,
            target=pax.get(b"linkpath") or _text(link),
            xattrs={key[len(_XATTR) :]: value for key, value in pax.items() if key.startswith(_XATTR)},
        )
        if b"\0" in b"".join((entry.path, entry.target, *entry.xattrs)):
            raise self._corrupt("has a NUL byte in a name")
        if entry.kind in (stat.S_IFCHR, stat.S_IFBLK):
            entry.device = _number(major), _number(minor)
        elif entry.kind == stat.S_IFREG:
            self._parse_regions(entry, header, pax, stored=_size(number(b"size", size)))
        return entry

    def _parse_regions(self, entry: Entry, header: bytes, pax: dict[bytes, bytes], stored: int) -> None:
        start, size = self._position, stored
        if header[156:157] == b"S":
            size, numbers = _number(header[483:495]), self._old_sparse_map(header)
            start = self._position
        elif real_size := pax.get(b"GNU.sparse.realsize") or pax.get(b"GNU.sparse.size"):
            size = int(real_size)
            if pax.get(b"GNU.sparse.major") == b"1":
                numbers = self._inline_sparse_map()
            else:
                numbers = [int(text) for text in pax.get(_SPARSE_MAP, b"").split(b",") if text]
        else:
            numbers = [0, stored]
        self._data_end = start + stored
        entry.size = _size(size)
        entry.regions = list(zip(numbers[::2], numbers[1::2], strict=True))
        end = 0
        for offset, length in entry.regions:
            if not end <= offset <= offset + length <= size:
                raise self._corrupt("has a sparse map that is out of order")
            end = offset + length
        if self._position + sum(numbers[1::2]) != self._data_end:
            raise self._corrupt("has a sparse map that does not match its data")

    def _old_sparse_map(self, header: bytes) -> list[int]:
        fields, goes_on = header[386:482], header[482]
        while goes_on:
            record = self._read_header_part(_RECORD)
            fields, goes_on = fields + record[:504], record[504]
        pairs = (fields[at : at + 24] for at in range(0, len(fields), 24))
        return [_number(half) for pair in pairs if pair[0] for half in (pair[:12], pair[12:])]

    def _inline_sparse_map(self) -> list[int]:
        text = bytearray(self._read_header_part(_RECORD))
        wanted, lines = 1 + 2 * int(text.partition(b"\n")[0]), text.count(b"\n")
        while lines < wanted:
            record = self._read_header_part(_RECORD)
            text += record
            lines += record.count(b"\n")
        return [int(line) for line in text.split(b"\n")[1:wanted]]


def shown(name: bytes) -> str:
    """Quote a name from an archive for a message of one short line."""
    text = name.decode(errors="replace")
    return repr(text if len(text) <= 120 else f"{text[:60]}...{text[-57:]}")


def _text(raw: bytes) -> bytes:
    return raw.partition(b"\0")[0]


def _number(raw: bytes) -> int:
    if raw[0] & 0x80:
        # GNU's binary form, where the second bit is the sign.
        return int.from_bytes(raw, signed=True) + (0 if raw[0] & 0x40 else 0x80 << 8 * (len(raw) - 1))
    return int(_text(raw.strip(b" \0")) or b"0", 8)


def _size(size: int) -> int:
    if size < 0:
        raise ValueError(size)
    if size > MAX_FILE_BYTES:
        raise LimitExceeded("a file passes ext4's limit of 16 TiB")
    return size


def _checksum_matches(header: bytes) -> bool:
    try:
        stated = _number(header[148:156])
    except ValueError:
        return False
    rest = header[:148] + b" " * 8 + header[156:]
    # Old tars summed signed bytes.
    return stated == sum(rest) or stated == sum(memoryview(rest).cast("b"))


def _pax_records(body: bytes) -> dict[bytes, bytes]:
    records, regions, at = {}, [], 0
    while at < len(body):
        space = body.index(b" ", at, at + 20)
        end = at + int(body[at:space])
        key, equals, value = body[space + 1 : end - 1].partition(b"=")
        if end <= space or not equals or body[end - 1 : end] != b"\n":
            raise ValueError(key)
        # The oldest sparse form repeats these two keys.
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):
            regions.append(value)
        records[key], at = value, end
    return records | {_SPARSE_MAP: b",".join(regions)} if regions else records


def _pax_time(text: bytes) -> int:
    match = _PAX_TIME.fullmatch(text)
    if not match:
        raise ValueError(text)
    sign, seconds, fraction = match.groups(b"")
    return int(sign + seconds + fraction.ljust(9, b"0"))
