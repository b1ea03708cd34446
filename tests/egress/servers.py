"""What sandboxes call in these tests: web servers that demand a token, and a SOCKS5 server."""

import base64
import json
import select
import socket
import socketserver
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.support.servers import Certificate

TOKEN = "tok-5f1c9a7e3b2d48c6a0e1"
PASSWORD = "pw-81d0c7b64e2f"
# The first three share an address. The last has a certificate that the nodes do not trust.
NAMES = ("api.test", "other.test", "a.wild.test", "stranger.test")
HEADER = {"Authorization": "Bearer ${e2b.secrets.token}"}


@dataclass(frozen=True)
class Upstream:
    certificate: Certificate
    log: Path

    def take(self) -> list[dict]:
        """Return the requests since the last call."""
        requests = [json.loads(line) for line in self.log.read_text().splitlines()]
        self.log.write_text("")
        return requests


@contextmanager
def upstream(host, folder: Path):
    made = Upstream(Certificate.create(folder, NAMES), folder / "requests")
    made.log.touch()
    files = (Path(__file__).with_name("upstream.mjs"), made.certificate.cert, made.certificate.key, made.log)
    with subprocess.Popen(host.command("node", *files, TOKEN), stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"ready\n"
            yield made
        finally:
            process.kill()


class SocksServer(socketserver.ThreadingTCPServer):
    """It takes one login, notes what it is asked for, and connects to that port of `leads_to`."""

    daemon_threads = allow_reuse_address = True
    block_on_close = False

    def __init__(self, *args):
        super().__init__(*args)
        self.asked, self.leads_to, self.tls = [], "", None


class Socks(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError, IndexError):
            tls = self.server.tls
            self._serve(tls.wrap_socket(self.request, server_side=True) if tls else self.request)

    def _serve(self, client):
        def counted():
            return client.recv(client.recv(1)[0])

        client.recv(1), counted()
        client.sendall(b"\x05\x02")
        if (client.recv(1), counted(), counted()) != (b"\x01", b"me", PASSWORD.encode()):
            return client.sendall(b"\x01\x01")
        client.sendall(b"\x01\x00")
        host = counted().decode() if client.recv(4)[3] == 3 else socket.inet_ntoa(client.recv(4))
        port = int.from_bytes(client.recv(2))
        self.server.asked.append((host, port))
        with socket.create_connection((self.server.leads_to, port)) as server:
            client.sendall(b"\x05\x00\x00\x01" + bytes(6))
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                (server if source is client else client).sendall(data)
        return None


def files_with(text: str, *folders: Path) -> list[str]:
    """Also finds it in base64 and in hex. Mounts below the folders are left out."""
    data = text.encode()
    shifted = (base64.b64encode(bytes(shift) + data).decode()[4:-4] for shift in range(3))
    patterns = [f"-e{one}" for one in (text, data.hex(), *shifted)]
    search = ("grep", "-laF", *patterns, "{}", "+")
    done = subprocess.run(["find", *folders, "-xdev", "-type", "f", "-exec", *search], stdout=subprocess.PIPE)
    return done.stdout.decode().split()
