"""A web server on loopback that can be slow, narrow, faulty or locked."""

import os
import re
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


@dataclass
class Site:
    root: Path
    delay_s: float = 0.0
    bytes_per_s: float | None = None
    """Shared by all connections."""
    query: str = ""
    """What a request must carry, byte for byte."""
    lists: bool = True
    ranges: bool = True
    fault: object = lambda path: None
    """Gives a status, "drop", "cut" or None for a request's path."""
    paths: list = field(default_factory=list)
    url: str = ""
    free_at: float = 0.0
    lock: object = field(default_factory=threading.Lock)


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
            fault = site.fault(name) or (403 if query != site.query else None)
        time.sleep(site.delay_s)
        path = self.translate_path(name)
        self.close_connection = fault in ("drop", "cut")
        if isinstance(fault, int):
            self.send_error(fault)
        elif fault == "drop":
            return
        elif os.path.isfile(path):
            self._send(site, path, fault == "cut")
        elif site.lists and os.path.isdir(path):
            self.wfile.write(self.list_directory(path).read() * (self.command == "GET"))
        else:
            self.send_error(404)

    do_HEAD = do_GET

    def _send(self, site, path, cut):
        total = os.path.getsize(path)
        span = site.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        start, end = (int(span[1]), min(int(span[2]) + 1, total)) if span else (0, total)
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", str(end - start))
        self.send_header("ETag", f'"{os.stat(path).st_mtime_ns}"')
        if span:
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{total}")
        self.end_headers()
        end -= cut
        step = 1 << (18 if site.bytes_per_s else 30)
        with open(path, "rb") as file:
            for at in range(start, end if self.command == "GET" else start, step):
                size = min(step, end - at)
                if site.bytes_per_s:
                    with site.lock:
                        now = time.monotonic()
                        due = site.free_at = max(site.free_at, now) + size / site.bytes_per_s
                    time.sleep(due - now)
                self.connection.sendfile(file, at, size)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(root, **settings):
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.site = Site(root, url=f"http://127.0.0.1:{server.server_port}", **settings)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.site
        finally:
            server.shutdown()
