"""A closed network for tests: hosts in namespaces of their own, on one switch that leads nowhere else.

    with closed_world() as world:
        node = world.add_host("198.51.100.1")
        web = world.add_host("203.0.113.10")
        world.serve_name(web, 80, "web")
        world.dns.records["web.test"] = ["A 203.0.113.10"]
        node.run("aenv", "ls")

The documentation ranges (198.51.100.0/24, 203.0.113.0/24) count as public to a node's firewall.
A host's commands share a mount namespace, in which /etc/resolv.conf names the world's DNS server.
"""

import os
import socket
import socketserver
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dns.message
import dns.rcode
import dns.rrset
import pytest

from aenv_cli.runtime.network import kernel

DNS_ADDRESS = "198.51.100.53"

needs_namespaces = pytest.mark.skipif(
    not (kernel.can_create_namespace() and kernel.find_tool("nft") and kernel.find_tool("ip")),
    reason="needs root, nftables and iproute2 to build a closed network",
)

# The copies of other tests' mounts would keep their FUSE servers and namespaces alive.
_HOLD = """
awk -v tmp="$2/" '$3 ~ /^(fuse|nsfs)/ && index($2, tmp) == 1 {print $2}' /proc/self/mounts |
    xargs -r umount -l -c 2>/dev/null
mount --bind "$1" /etc/resolv.conf && echo ready && exec cat
"""


class Namespace:
    """A network and a mount namespace, held by a process that ends when this one does."""

    def __init__(self, resolv_conf: Path, addresses=()):
        self.resolv_conf, self.addresses = resolv_conf, addresses
        command = ["unshare", "--net", "--mount", "sh", "-c", _HOLD, "sh", resolv_conf, tempfile.gettempdir()]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.pid = self._holder.pid
        self.path = Path(f"/proc/{self.pid}/ns/net")
        assert self._holder.stdout.readline() == b"ready\n"
        assert self.path.stat().st_ino != os.stat("/proc/self/ns/net").st_ino

    @property
    def address(self) -> str:
        return self.addresses[0]

    def close(self):
        with self._holder:
            self._holder.kill()

    def command(self, *argv) -> list[str]:
        """Return `argv` wrapped to run inside, for `subprocess`. The process keeps its ID."""
        return [
            "nsenter",
            f"--target={self.pid}",
            "--net",
            "--mount",
            f"--wdns={Path.cwd()}",
            *map(str, argv),
        ]

    def run(self, *argv, **options) -> subprocess.CompletedProcess:
        options = {"capture_output": True, "text": True, "timeout": 120, **options}
        check = options.pop("check", True)
        done = subprocess.run(self.command(*argv), **options)
        assert not (check and done.returncode), f"{argv} ended with {done.returncode}: {done.stderr}"
        return done

    def ip(self, *lines: str):
        self.run("ip", "-batch", "-", input="\n".join(lines))

    def call(self, function, *args, **kwargs):
        """Call a function in a thread inside the network namespace; the mounts stay the test's own.

        The sockets, threads and processes that it makes stay inside after it returns.
        """

        def work():
            with kernel.inside(self.path):
                return function(*args, **kwargs)

        with ThreadPoolExecutor(1) as executor:
            return executor.submit(work).result()

    def socket(self, kind=socket.SOCK_STREAM, family=socket.AF_INET) -> socket.socket:
        made = self.call(socket.socket, family, kind)
        made.settimeout(10)
        return made


class DnsZone:
    """What the test DNS server knows: for each name, records such as "A 203.0.113.7" or "CNAME a.test."."""

    def __init__(self):
        self.records: dict[str, list[str]] = {}
        self.asked: list[str] = []

    def reply(self, wire: bytes, *, tcp: bool) -> bytes:
        query = dns.message.from_wire(wire)
        reply = dns.message.make_response(query, recursion_available=True)
        name = query.question[0].name.to_text(omit_final_dot=True).lower()
        self.asked.append(name)
        if name not in self.records:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        while records := [record.split(" ", 1) for record in self.records.get(name, ())]:
            reply.answer += [dns.rrset.from_text(f"{name}.", 60, "IN", *record) for record in records]
            name = records[0][1].rstrip(".") if records[0][0] == "CNAME" else None
        return reply.to_wire(max_size=65535 if tcp else max(query.payload, 512), prefer_truncation=True)


class _TcpServer(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    block_on_close = False


class World:
    def __init__(self, stack: ExitStack):
        self._stack = stack
        self._resolv_conf = Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-")), "resolv.conf"
        )
        self._resolv_conf.write_text(f"nameserver {DNS_ADDRESS}\n")
        self._switch = self.add_namespace()
        self._switch.ip("link add switch up type bridge")
        self.dns = DnsZone()
        self.serve_dns(self.add_host(DNS_ADDRESS), DNS_ADDRESS, self.dns)

    def add_namespace(self, *addresses: str) -> Namespace:
        """Return a namespace that has only loopback."""
        namespace = Namespace(self._resolv_conf, addresses)
        self._stack.callback(namespace.close)
        # A new namespace inherits the machine's setting.
        namespace.call(kernel.sysctl("ipv4/ip_forward").write_text, "0")
        namespace.ip("link set lo up")
        return namespace

    def add_host(self, *addresses: str) -> Namespace:
        """Return a host with these addresses on `eth0`. Every host reaches every other."""
        host = self.add_namespace(*addresses)
        self._switch.ip(f"link add p{host.pid} up master switch type veth peer name eth0 netns {host.pid}")
        added = (f"address add {address}/32 dev eth0" for address in addresses)
        # The MAC follows from the address, so that neighbours find a host that takes another's place.
        mac = "02:00:" + socket.inet_aton(host.address).hex(":")
        host.ip(*added, f"link set eth0 address {mac} up", "route add default dev eth0")
        return host

    def serve(self, host: Namespace, server_class, address: tuple[str, int], handler):
        """Run a `socketserver` or `http.server` server on a host until the world ends."""
        server = self._stack.enter_context(host.call(server_class, address, handler))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self._stack.callback(server.shutdown)
        return server

    def serve_name(self, host: Namespace, port: int, name: str, *, address: str = ""):
        """Answer each HTTP request, and each other line, with `name` and the caller's address."""

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                body = f"{name} {self.client_address[0]}\n".encode()
                while (line := self.rfile.readline()) and b" HTTP/1." not in line:
                    self.wfile.write(body)
                while line and self.rfile.readline().strip():
                    pass
                if line:
                    self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))

        self.serve(host, _TcpServer, (address, port), Handler).handle_error = lambda *_: None

    def serve_dns(self, host: Namespace, address: str, zone: DnsZone):
        class Datagram(socketserver.BaseRequestHandler):
            def handle(self):
                wire, udp = self.request
                udp.sendto(zone.reply(wire, tcp=False), self.client_address)

        class Stream(socketserver.StreamRequestHandler):
            def handle(self):
                reply = zone.reply(self.rfile.read(int.from_bytes(self.rfile.read(2))), tcp=True)
                self.wfile.write(len(reply).to_bytes(2) + reply)

        self.serve(host, socketserver.UDPServer, (address, 53), Datagram)
        self.serve(host, _TcpServer, (address, 53), Stream)


@contextmanager
def closed_world():
    with ExitStack() as stack:
        yield World(stack)
