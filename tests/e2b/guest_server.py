"""The web server that the proxy's tests run in a guest, which has only the standard library."""

import base64
import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

go_on = threading.Semaphore(0)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def begin(self, status, *headers):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def do_GET(self):
        if self.path == "/socket":
            self.websocket()
        elif self.path == "/events":
            self.begin(200, ("Content-Type", "text/event-stream"), ("Transfer-Encoding", "chunked"))
            self.chunk(b"data: first\n\n")
            go_on.acquire()
            self.chunk(b"data: second\n\n")
            self.chunk(b"")
        elif self.path == "/broken":
            self.begin(200, ("Transfer-Encoding", "chunked"))
            self.chunk(b"half")
        elif self.path == "/nonsense":
            self.wfile.write(b"SSH-2.0\r\n\r\n")
        else:
            if self.path == "/go-on":
                go_on.release()
            body = json.dumps(
                {"path": self.path, "headers": self.seen_headers(), "names": list(self.headers)}
            ).encode()
            status = 404 if self.path == "/absent" else 200
            self.begin(status, ("Content-Length", len(body)), ("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"))
            self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def seen_headers(self):
        return {name.lower(): value for name, value in self.headers.items()}

    def do_POST(self):
        """Send each piece of the body back as it comes."""
        self.begin(200, ("Transfer-Encoding", "chunked"))
        if self.headers["Transfer-Encoding"]:
            while size := int(self.rfile.readline(), 16):
                self.chunk(self.rfile.read(size + 2)[:-2])
            self.rfile.readline()
        else:
            self.chunk(self.rfile.read(int(self.headers["Content-Length"])))
        self.chunk(b"")

    def frame(self, first, data):
        size = bytes([len(data)]) if len(data) < 126 else b"\x7f" + len(data).to_bytes(8)
        self.wfile.write(bytes([first]) + size + data)

    def websocket(self):
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = ("Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode())
        chosen = ("Sec-WebSocket-Protocol", self.headers["Sec-WebSocket-Protocol"].split(", ")[-1])
        self.begin(101, ("Upgrade", "websocket"), ("Connection", "Upgrade"), accept, chosen)
        greeting = json.dumps(self.seen_headers()).encode()
        self.frame(0x01, greeting[:5])
        self.frame(0x89, b"ping")
        self.frame(0x80, greeting[5:])
        while head := self.rfile.read(2):
            size = head[1] & 127
            size = size if size < 126 else int.from_bytes(self.rfile.read(2 if size == 126 else 8))
            mask = int.from_bytes((self.rfile.read(4) * (size // 4 + 1))[:size])
            data = (int.from_bytes(self.rfile.read(size)) ^ mask).to_bytes(size)
            if data == b"leave":
                self.frame(0x88, (4001).to_bytes(2) + b"as asked")
            elif head[0] in (0x81, 0x82):
                self.frame(head[0], data)
        self.close_connection = True


for address in sys.argv[1:]:
    host, port = address.split(":")
    threading.Thread(target=ThreadingHTTPServer((host, int(port)), Handler).serve_forever).start()
print("ready", flush=True)
threading.Event().wait()
