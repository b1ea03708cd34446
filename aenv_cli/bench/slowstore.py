"""Serves a store in a folder as a far-away S3 bucket, which takes only small uploads."""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch
from urllib.parse import parse_qs, urlsplit

from aenv_cli.registry.objects.directory import DirectoryStore

BUCKET = "s3://bench"
_CHUNK_BYTES = 32 << 10
_KEY = re.compile(r"/bench/((?:[\w-]+/)*[\w-]+\.\w+)")
_PREFIX = re.compile(r"[\w-]+/[\w-]*")


class SlowStore(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, folder: Path, latency: float, bytes_per_second: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.objects = DirectoryStore(f"file://{folder}")
        self.latency = latency
        self.sent_bytes = 0
        self._bytes_per_second = bytes_per_second
        self._lock = threading.Lock()
        self._free_at = 0.0

    def carry(self, size: int) -> None:
        """Wait for the one link that all connections share."""
        with self._lock:
            self.sent_bytes += size
            # A sleep lasts longer than asked, and that should not make the link slower than it is.
            self._free_at = max(self._free_at, time.monotonic() - 0.002) + size / self._bytes_per_second
            wait = self._free_at - time.monotonic()
        time.sleep(max(0, wait))


class _Handler(BaseHTTPRequestHandler):
    server: SlowStore
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_: object) -> None:
        """Stay quiet."""

    def do_GET(self) -> None:
        time.sleep(self.server.latency)
        if prefixes := parse_qs(urlsplit(self.path).query).get("prefix"):
            self._list(prefixes[0])
            return
        if not (key := _KEY.fullmatch(self.path)) or not (path := self.server.folder / key[1]).is_file():
            self._begin(404, 0)
            return
        size = path.stat().st_size
        start, end, headers = 0, size, {"Last-Modified": self.date_time_string()}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            start, end = int(wanted[1]), min(int(wanted[2]) + 1, size)
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        self._begin(206 if wanted else 200, end - start, **headers)
        with open(path, "rb", buffering=0) as file:
            for offset in range(start, end, _CHUNK_BYTES) if self.command == "GET" else ():
                chunk = os.pread(file.fileno(), min(_CHUNK_BYTES, end - offset), offset)
                self.server.carry(len(chunk))
                self.wfile.write(chunk)

    do_HEAD = do_GET

    def do_PUT(self) -> None:
        data = self.rfile.read(int(self.headers["Content-Length"]))
        time.sleep(self.server.latency)
        if key := _KEY.fullmatch(self.path):
            self.server.objects.put(key[1], data)
        self._begin(200 if key else 400, 0)

    def do_DELETE(self) -> None:
        time.sleep(self.server.latency)
        if key := _KEY.fullmatch(self.path):
            self.server.objects.delete(key[1])
        self._begin(204, 0)

    def _list(self, prefix: str) -> None:
        rows = "".join(
            f"<Contents><Key>{entry.key}</Key><Size>{entry.size}</Size>"
            f"<LastModified>{datetime.fromtimestamp(entry.modified, UTC):%FT%TZ}</LastModified></Contents>"
            for entry in (self.server.objects.entries(prefix) if _PREFIX.fullmatch(prefix) else ())
            if _KEY.fullmatch(f"/bench/{entry.key}")
        )
        body = f"<ListBucketResult>{rows}</ListBucketResult>".encode()
        self._begin(200, len(body))
        self.wfile.write(body)

    def _begin(self, status: int, length: int, **headers: str) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **headers}.items():
            self.send_header(name, value)
        self.end_headers()


@contextmanager
def slow_store(folder: Path, *, latency: float, bytes_per_second: float) -> Iterator[SlowStore]:
    """While it runs, this process's AWS settings name it and nothing else, and the folder is `BUCKET`."""
    with SlowStore(folder, latency, bytes_per_second) as server:
        others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        ours = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "bench"),
            **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
            **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
        }
        threading.Thread(target=server.serve_forever, name="slow-store", daemon=True).start()
        try:
            with patch.dict(os.environ, others | ours, clear=True):
                yield server
        finally:
            server.shutdown()
