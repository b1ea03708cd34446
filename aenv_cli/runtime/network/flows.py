"""The first packet of each of a guest's connections, as its slot's firewall reports them.

The structures are linux/netfilter/nfnetlink_log.h's.
"""

import asyncio
import errno
import socket
import struct
from collections.abc import Callable, Iterator

from aenv_cli.runtime.network.journal import Outcome, Visit, gap
from aenv_cli.runtime.network.netlink import ACK, attribute, attributes, message

LOG_GROUP = 1

_NETFILTER, _PACKET, _CONFIGURE = 12, 4 << 8, 4 << 8 | 1
_COMMAND, _MODE, _THRESHOLD, _BIND, _COPY_PACKET = 1, 2, 5, 1, 2
_PAYLOAD, _PREFIX = 9, 10
_HEADER = struct.Struct("=IH10x4x")
_SO_RCVBUFFORCE = 33
# The longest IP header, and the ports after it.
_COPIED_BYTES = 64
# The buffer and the pause together bound what a flood of connections costs the node.
_BUFFER_BYTES = 1 << 19
_PAUSE_SECONDS = 0.1
_MOST_AT_ONCE = 4096
_PROTOCOLS = {1: "icmp", 6: "tcp", 17: "udp"}
_OUTCOMES: dict[bytes, Outcome] = {b"allowed\0": "allowed", b"refused\0": "refused"}
_TOO_FAST = gap("connections came faster than they are recorded")


def open_log() -> socket.socket:
    """Subscribe to the reports of the calling thread's namespace."""
    settings = (
        attribute(_COMMAND, bytes([_BIND]))
        + attribute(_MODE, struct.pack("!IBx", _COPIED_BYTES, _COPY_PACKET))
        + attribute(_THRESHOLD, struct.pack("!I", 1))
    )
    log = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, _NETFILTER)
    try:
        try:
            log.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
        except PermissionError:  # The root of a user namespace gets no more than the host's limit.
            log.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        log.send(message(_CONFIGURE, ACK, struct.pack("!xxH", LOG_GROUP) + settings))
        if code := -struct.unpack_from("=i", log.recv(4096), 16)[0]:
            raise OSError(code, "the kernel does not report connections (nfnetlink_log)")
    except BaseException:
        log.close()
        raise
    return log


def read_log(log: socket.socket) -> Iterator[Visit]:
    """Yield the reports that wait."""
    for _ in range(_MOST_AT_ONCE):
        try:
            data = log.recv(8192)
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                return
            yield _TOO_FAST
            continue
        while len(data) >= _HEADER.size:
            length, kind = _HEADER.unpack_from(data)
            if kind == _PACKET:
                fields = dict(attributes(data[_HEADER.size : length]))
                yield _visit(_OUTCOMES.get(fields.get(_PREFIX, b""), "unknown"), fields[_PAYLOAD])
            data = data[length + -length % 4 :]


def _visit(outcome: Outcome, packet: bytes) -> Visit:
    protocol = _PROTOCOLS.get(packet[9], str(packet[9]))
    ports = packet[(packet[0] & 0xF) * 4 :] if protocol in ("tcp", "udp") else b""
    address = socket.inet_ntoa(packet[16:20])
    return Visit("connection", outcome, "", address, int.from_bytes(ports[2:4]), protocol)


class FlowWatch:
    """Reads a slot's reports for one guest. The socket stays the slot's to close."""

    def __init__(self, log: socket.socket, on_visit: Callable[[Visit], None]) -> None:
        self._log, self._on_visit = log, on_visit
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._listen()

    def read(self) -> None:
        for visit in read_log(self._log):
            self._on_visit(visit)

    def close(self) -> None:
        self._loop.remove_reader(self._log.fileno())
        if self._pause:
            self._pause.cancel()
        self.read()

    def _listen(self) -> None:
        self._loop.add_reader(self._log.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        self._loop.remove_reader(self._log.fileno())
        self._pause = self._loop.call_later(_PAUSE_SECONDS, self._listen)
        self.read()
