"""A web server on loopback that can be slow, narrow, faulty or locked."""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

# A site with limited bandwidth sends pieces of this size, so that its connections take turns.
PIECE_BYTES = 256 << 10


class Request(NamedTuple):
    method: str
    path: str
    range: str | None


@dataclass
class Site:
    """How the server behaves. A test may change any of it while the server runs."""

    root: Path
    delay_s: float = 0.0
    bytes_per_s: float | None = None
    """Shared by all connections."""
    query: str = ""
    """What a request must carry, byte for byte."""
    lists: bool = True
    """Whether folders have index pages."""
    ranges: bool = True
    """Whether range requests are honoured."""
    fault: Callable[[Request], int | str | None] = lambda request: None
    """Chooses an error status, "drop" for no answer, "cut" for one a byte short, or None."""
    paths: list = field(default_factory=list)
    """The path of every request so far."""
    url: str = ""
    free_at: float = 0.0
    """When the link will have carried all that is queued for it."""
    lock: object = field(default_factory=threading.Lock)

    def wait_for_link(self, size_bytes):
        with self.lock:
            now = time.monotonic()
            self.free_at = max(self.free_at, now) + size_bytes / self.bytes_per_s
            wait_s = self.free_at - now
        time.sleep(wait_s)


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *words):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        site = self.server.site
        self.directory = str(site.root)
        name, _, query = self.path.partition("?")
        with site.lock:
            site.paths.append(name)
            fault = site.fault(Request(self.command, name, self.headers["Range"]))
        if not fault and query != site.query:
            fault = 403
        time.sleep(site.delay_s)
        path = self.translate_path(name)
        self.close_connection = fault in ("drop", "cut")
        if isinstance(fault, int):
            self.send_error(fault)
        elif fault == "drop":
            return
        elif os.path.isfile(path):
            self._send_file(site, path, cut=fault == "cut")
        elif site.lists and os.path.isdir(path):
            page = self.list_directory(path)  # This sends the headers.
            if self.command == "GET":
                self.wfile.write(page.read())
        else:
            self.send_error(404)

    do_HEAD = do_GET

    def _send_file(self, site, path, cut):
        start, end = self._send_headers(site, path)
        if self.command == "HEAD":
            return
        if cut:
            end -= 1
        with open(path, "rb") as file:
            while start < end:
                size = end - start
                if site.bytes_per_s:
                    size = min(size, PIECE_BYTES)
                    site.wait_for_link(size)
                self.connection.sendfile(file, start, size)
                start += size

    def _send_headers(self, site, path):
        """Announce the whole file or the range asked for. Return its start and end."""
        status = os.stat(path)
        start = 0
        end = status.st_size
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if span and site.ranges:
            start = int(span[1])
            end = min(int(span[2]) + 1, status.st_size)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{status.st_size}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(end - start))
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        self.end_headers()
        return start, end


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # The default of 5 would turn away readers that start together.


@contextmanager
def serving(root, **settings):
    """Serve a folder until the block ends. The settings are the fields of the `Site` it gives."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.site = Site(root, url=f"http://127.0.0.1:{server.server_port}", **settings)
        options = {"poll_interval": 0.01}  # Shutting down takes this long.
        threading.Thread(target=server.serve_forever, kwargs=options, daemon=True).start()
        try:
            yield server.site
        finally:
            server.shutdown()
