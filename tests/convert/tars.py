"""Tiny tars, built in memory."""

import io
import tarfile
from collections.abc import Iterable

Member = tuple[tarfile.TarInfo, bytes]


def member(name, kind, data=b"", *, xattrs=None, pax=None, **fields) -> Member:
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mtime = kind, len(data), 1_600_000_000
    info.mode = 0o755 if kind == tarfile.DIRTYPE else 0o644
    info.pax_headers = dict(pax or {})
    for key, value in (xattrs or {}).items():
        info.pax_headers[f"SCHILY.xattr.{key}"] = value.decode(errors="surrogateescape")
    for field, value in fields.items():
        setattr(info, field, value)
    return info, data


def file(name, data=b"", **fields) -> Member:
    return member(name, tarfile.REGTYPE, data, **fields)


def folder(name, **fields) -> Member:
    return member(name, tarfile.DIRTYPE, **fields)


def symlink(name, target, **fields) -> Member:
    return member(name, tarfile.SYMTYPE, linkname=target, **fields)


def hardlink(name, target, **fields) -> Member:
    return member(name, tarfile.LNKTYPE, linkname=target, **fields)


def whiteout(name) -> Member:
    parent, slash, base = name.rpartition("/")
    return file(f"{parent}{slash}.wh.{base}")


def opaque(name) -> Member:
    return file(f"{name}/.wh..wh..opq")


def tar_of(members: Iterable[Member], format=tarfile.PAX_FORMAT) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format) as archive:
        for info, data in members:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()
