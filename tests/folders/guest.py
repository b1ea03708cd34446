"""Speaks to the host's side of a shared folder as a guest would, or as it should not."""

import itertools
import os
import stat
import struct
from typing import NamedTuple

from aenv_cli.runtime.folders import fuse
from aenv_cli.runtime.folders.fuse import Opcode, Request


class Node(NamedTuple):
    id: int
    path: bytes


TOP = Node(fuse.TOP, b"")


def names(*parts: bytes) -> bytes:
    return b"".join(part + b"\0" for part in parts)


def request(opcode, node=TOP, arguments=b"", *, serial=1, other=TOP, uid=0) -> Request:
    return Request(serial, node.id, opcode, 0, uid, uid, node.path, other.path, arguments)


def transfer(handle, offset=0, size=0, flags=0) -> bytes:
    return fuse.TRANSFER_IN.pack(handle, offset, size, flags)


def setattr_in(valid, *, size=0, mode=0, uid=0, gid=0) -> bytes:
    return fuse.SETATTR_IN.pack(valid, 0, size, 0, 0, 0, 0, mode, uid, gid)


def body_of(answer: bytes) -> bytes:
    if number := fuse.ERROR.unpack_from(answer)[0]:
        raise OSError(number, os.strerror(number))
    return answer[fuse.ERROR.size :]


class Guest:
    def __init__(self, server) -> None:
        self.server = server
        self._serials = itertools.count(1)

    def request(self, *arguments, **options) -> Request:
        return request(*arguments, serial=next(self._serials), **options)

    def call(self, *arguments, **options) -> bytes:
        return body_of(self.server.answer(0, self.request(*arguments, **options)))

    def lookup(self, path: str) -> Node:
        node = TOP
        for name in os.fsencode(path).split(b"/"):
            (number,) = fuse.NODE.unpack_from(self.call(Opcode.LOOKUP, node, names(name)))
            node = Node(number, os.path.join(node.path, name))
        return node

    def owner_and_mode(self, node: Node) -> tuple[int, int, int]:
        mode, _, uid, gid = struct.unpack_from("<4I", self.call(Opcode.GETATTR, node), 76)
        return uid, gid, stat.S_IMODE(mode)

    def open(self, node: Node, flags=os.O_RDONLY) -> int:
        return fuse.OPEN_OUT.unpack(self.call(Opcode.OPEN, node, fuse.OPEN_IN.pack(flags)))[0]

    def read(self, node: Node, handle: int) -> bytes:
        return self.call(Opcode.READ, node, transfer(handle, size=4096))

    def write(self, node: Node, handle: int, data: bytes) -> None:
        self.call(Opcode.WRITE, node, transfer(handle) + data)

    def create(self, name: str, mode=0o644, uid=0) -> Node:
        self.call(Opcode.CREATE, TOP, fuse.CREATE_IN.pack(os.O_WRONLY, mode) + names(name.encode()), uid=uid)
        return self.lookup(name)
