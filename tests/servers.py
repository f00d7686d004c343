"""A web server on loopback that can be slow, narrow, faulty or locked, or act as a bucket."""

import json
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
from urllib.parse import parse_qsl, unquote

# A site with limited bandwidth sends pieces of this size, so that its connections take turns.
PIECE_BYTES = 256 << 10
# So that even a small folder of a bucket takes several pages.
GCS_PAGE_NAMES = 3


class Request(NamedTuple):
    method: str
    path: str
    range: str | None
    query: str


class Answer(NamedTuple):
    status: int
    body: str = ""
    headers: tuple = ()
    """Pairs of a name and a value."""
    announced_bytes: int | None = None
    """A length for the body that is never reached, so that a client that waits for it fails."""


def page(html):
    return Answer(200, html, (("Content-Type", "text/html; charset=utf-8"),))


def redirect(location):
    return Answer(302, headers=(("Location", location),))


@dataclass
class Site:
    """How the server behaves. A test may change any of it while the server runs."""

    root: Path
    delay_s: float = 0.0
    bytes_per_s: float | None = None
    """Shared by all connections."""
    query: str | None = ""
    """What a request must carry, byte for byte. None allows any."""
    gcs: bool = False
    """Whether to speak Google Cloud Storage's JSON API, with a bucket for each folder."""
    lists: bool = True
    """Whether folders have index pages."""
    ranges: bool = True
    """Whether range requests are honoured."""
    fault: Callable[[Request], int | str | Answer | Path | None] = lambda request: None
    """Chooses an error status, "drop" for no answer, "cut" for one a byte short, a whole
    answer, another file to send, or None."""
    paths: list = field(default_factory=list)
    """The path of every request so far."""
    headers: list = field(default_factory=list)
    """The headers of every request so far."""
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
            site.headers.append(self.headers)
            fault = site.fault(Request(self.command, name, self.headers["Range"], query))
        if not fault and site.query not in (None, query):
            fault = 403
        time.sleep(site.delay_s)
        if site.gcs:
            name = re.sub(r"^/download/storage/v1/b/([^/]+)/o/(?=[^/]+$)", r"/\1/", name)
            if listed := re.fullmatch(r"/storage/v1/b/([^/]+)/o", name):
                fault = fault or _gcs_listing(site.root / unquote(listed[1]), query)
        path = self.translate_path(name)
        if isinstance(fault, Path):
            path = fault
        self.close_connection = fault in ("drop", "cut")
        if fault and isinstance(fault, int):
            self.send_error(fault)
        elif isinstance(fault, Answer):
            self._send_answer(fault)
        elif fault == "drop":
            return
        elif os.path.isfile(path):
            self._send_file(site, path, cut=fault == "cut")
        elif site.lists and os.path.isdir(path):
            listing = self.list_directory(path)  # This sends the headers.
            if self.command == "GET":
                self.wfile.write(listing.read())
        else:
            self.send_error(404)

    do_HEAD = do_GET

    def _send_answer(self, answer):
        body = answer.body.encode()
        self.send_response(answer.status)
        for name, value in answer.headers:
            self.send_header(name, value)
        self.send_header("Content-Length", str(answer.announced_bytes or len(body)))
        self.end_headers()
        self.close_connection = answer.announced_bytes is not None
        if self.command == "GET":
            self.wfile.write(body)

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
        if span and site.ranges and int(span[1]) >= end:
            self.send_response(416)
            self.send_header("Content-Range", f"bytes */{end}")
            start = end
        elif span and site.ranges:
            start = int(span[1])
            end = min(int(span[2]) + 1, status.st_size)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{status.st_size}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(end - start))
        self.send_header("ETag", f'"{status.st_mtime_ns}"')
        if site.gcs:
            self.send_header("X-Goog-Generation", str(status.st_mtime_ns))
        self.end_headers()
        return start, end


def _gcs_listing(bucket, query):
    if not bucket.is_dir():
        return 404
    asked = dict(parse_qsl(query))
    prefix = asked.get("prefix", "")
    first = int(asked.get("pageToken", 0))
    end = first + GCS_PAGE_NAMES
    paths = sorted((bucket / prefix).glob("*"))
    listing = {"kind": "storage#objects"}
    for path in paths[first:end]:
        if path.is_dir():
            listing.setdefault("prefixes", []).append(f"{prefix}{path.name}/")
        else:
            listing.setdefault("items", []).append({"name": prefix + path.name})
    if end < len(paths):
        listing["nextPageToken"] = str(end)
    return Answer(200, json.dumps(listing), (("Content-Type", "application/json"),))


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
