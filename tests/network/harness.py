"""A node's network inside a closed host, and stand-in guests that speak through its TAP devices."""

import asyncio
import json
import os
import select
import socket
import threading
import time
from contextlib import ExitStack, suppress

import dns.message
import dns.query
import dns.rcode
import dns.rdatatype
import uvloop

from aenv_cli.runtime.network import (
    GATEWAY,
    GUEST_ADDRESS,
    GUEST_MAC,
    GUEST_PREFIX,
    NAMESERVER,
    EgressRules,
    Network,
    kernel,
)

HOST, WEB, OTHER = "198.51.100.1", "203.0.113.10", "203.0.113.20"
PRIVATE, PRIVATE_TOO, CGNAT = "192.168.7.1", "172.20.0.1", "100.64.0.1"
SUBNET = "10.212.0.0/14"
ALL = "0.0.0.0/0"


def only(*allow):
    return EgressRules.parse(allow, [ALL])


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def in_slot(link, *argv):
    with kernel.inside(link.namespace):
        return kernel.run_tool(*argv)


def slot_address(link):
    return json.loads(in_slot(link, "ip", "-j", "-4", "address", "show", "uplink"))[0]["addr_info"][0][
        "local"
    ]


class Guest:
    """A namespace with a guest's addresses. A thread carries its frames, as a VMM would."""

    def __init__(self, world, link):
        self.link = link
        self.namespace = world.add_namespace()
        self._nic = self.namespace.call(kernel.open_tap, "eth0")
        self.namespace.ip(
            f"link set eth0 address {GUEST_MAC} up",
            f"address add {GUEST_ADDRESS}/{GUEST_PREFIX} dev eth0",
            f"route add default via {GATEWAY}",
        )
        self._pump = None
        self.plug(link)

    def plug(self, link):
        self.link = link
        self._tap, self._stop = link.open_tap(), os.eventfd(0)
        self._pump = threading.Thread(target=self._carry, daemon=True)
        self._pump.start()

    def unplug(self):
        if self._pump:
            os.eventfd_write(self._stop, 1)
            self._pump.join()
            self._pump = None
            os.close(self._tap)
            os.close(self._stop)

    def close(self):
        self.unplug()
        os.close(self._nic)
        self.namespace.close()

    def _carry(self):
        other_end = {self._nic: self._tap, self._tap: self._nic}
        while self._stop not in (ready := select.select([*other_end, self._stop], [], [])[0]):
            for source in ready:
                with suppress(OSError):
                    os.write(other_end[source], os.read(source, 1 << 17))

    def connect(self, address, port=80):
        connection = self.namespace.socket()
        try:
            connection.connect((address, port))
        except OSError:
            connection.close()
            raise
        return connection

    def fetch(self, address, port=80):
        """Return the name of the server that answers, or None if the connection is refused."""
        with suppress(ConnectionRefusedError), self.connect(address, port) as connection:
            return talk(connection)[0]
        return None

    def ask(self, name, kind="A", *, tcp=False):
        query = dns.message.make_query(name, kind)
        return self.namespace.call(dns.query.tcp if tcp else dns.query.udp, query, NAMESERVER, 10)

    def resolve(self, name, **options):
        """Return the addresses of a name, or the name of the error."""
        reply = self.ask(name, **options)
        addresses = [
            item.address for rrset in reply.answer if rrset.rdtype == dns.rdatatype.A for item in rrset
        ]
        return dns.rcode.to_text(reply.rcode()) if reply.rcode() else sorted(addresses)

    def send_datagram(self, data, target, source=GUEST_ADDRESS):
        with self.namespace.socket(socket.SOCK_DGRAM) as udp:
            udp.bind((source, 0))
            udp.sendto(data, target)


def talk(connection):
    connection.sendall(b"hello\n")
    return connection.recv(100).decode().split()


class Node:
    """A `Network` on an event loop that lives inside `host`, behind blocking methods."""

    def __init__(self, world, host, run_dir, **options):
        self._world, self.host, self.run_dir = world, host, run_dir
        self._guests = ExitStack()
        self._loop = host.call(uvloop.new_event_loop)
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        host.call(self._thread.start)
        defaults = {"mode": "tap", "open_to_guests": (), "subnet": SUBNET, "pool_size": 1, "keep": ()}
        options = {**defaults, "user_mode_available": False, "resolv_conf": host.resolv_conf, **options}
        try:
            self.network = self.run(Network.start(run_dir=run_dir, **options))
        except BaseException:
            self._end_loop()
            raise

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def attach(self, sandbox_id, rules=None, **options):
        return self.run(self.network.attach(sandbox_id, rules or EgressRules(), **options))

    def update(self, sandbox_id, rules):
        self.run(self.network.update(sandbox_id, rules))

    def detach(self, sandbox_id):
        self.run(self.network.detach(sandbox_id))

    def guest(self, sandbox_id="a", rules=None, **options):
        guest = Guest(self._world, self.attach(sandbox_id, rules, **options))
        self._guests.callback(guest.close)
        return guest

    def stop(self):
        if not self._loop.is_closed():
            self._guests.close()
            self.run(self.network.stop())
            self._end_loop()

    def _end_loop(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
