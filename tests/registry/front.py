"""Stand-ins in front of real servers, for injecting faults."""

import http.client
import select
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field

from tests.support.servers import QuietHandler, http_server


class Exchange(QuietHandler):
    backend: str

    def forward(self, *, without: str = "", cut_at: int | None = None) -> bool:
        """Pass the request on, less one header, and break the reply off after `cut_at` bytes."""
        headers = {name: value for name, value in self.headers.items() if name not in (without, "Expect")}
        with closing(http.client.HTTPConnection(self.backend)) as connection:
            connection.request(self.command, self.path, self.content, headers)
            response = connection.getresponse()
            body = response.read()
        dropped = ("Transfer-Encoding", "Connection", "Date", "Server")
        headers = {name: value for name, value in response.getheaders() if name not in dropped}
        self.close_connection = cut_at is not None
        self.reply(response.status, body[:cut_at], {"Content-Length": str(len(body)), **headers})
        return True

    def answer(self, status: int, body: bytes = b"", **headers: str) -> bool:
        self.reply(status, body, {name.replace("_", "-"): value for name, value in headers.items()})
        return True


@dataclass(frozen=True)
class Seen:
    method: str
    path: str
    headers: dict[str, str]
    client_port: int


@dataclass
class Front:
    host: str = ""
    seen: list[Seen] = field(default_factory=list)
    # Returns true if it has answered the request.
    fault: Callable[[Exchange], object] = lambda exchange: False

    def requests(self, method: str, part: str) -> list[Seen]:
        return [seen for seen in self.seen if seen.method == method and part in seen.path]

    def fail(self, method: str, part: str, fault: Callable[[Exchange], object], times: int = 1000) -> None:
        left = iter(range(times))
        self.fault = lambda x: (
            x.command == method and part in x.path and next(left, None) is not None and fault(x)
        )


@contextmanager
def front_of(backend: str) -> Iterator[Front]:
    front = Front()

    class Handler(Exchange):
        def serve(self):
            self.backend, self.content = backend, self.body()
            front.seen.append(Seen(self.command, self.path, dict(self.headers), self.client_address[1]))
            if not front.fault(self):
                self.forward()

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    with http_server(Handler) as front.host:
        yield front


@contextmanager
def tunnel_proxy() -> Iterator[Front]:
    """Run an HTTPS proxy, to which every name is this host."""
    proxy = Front()

    class Handler(QuietHandler):
        def do_CONNECT(self):
            proxy.seen.append(Seen(self.command, self.path, dict(self.headers), self.client_address[1]))
            self.close_connection = True
            port = int(self.path.rpartition(":")[2])
            with socket.create_connection(("127.0.0.1", port)) as server, suppress(OSError):
                self.send_response(200)
                self.end_headers()
                other = {server: self.connection, self.connection: server}
                while (ready := select.select(list(other), [], [], 30)[0]) and (data := ready[0].recv(65536)):
                    other[ready[0]].sendall(data)

    with http_server(Handler) as proxy.host:
        yield proxy
