"""A file or folder at a URL, with as much of `Path` as recognising and reading shards needs."""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast
from urllib.parse import quote, unquote

from loadbench.remote.client import WEB_SCHEMES, Result, request
from loadbench.remote.failures import RefusedError
from loadbench.remote.file import BlockFile
from loadbench.util.errors import LoadbenchError, UsageError
from loadbench.util.redact import MARK, redacted

# Small requests at once, so that a thousand shards are looked up in seconds.
LOOKUPS = 16

# urlsplit would take a `?` or `#` in a bucket's key for the start of a query or a fragment.
_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<user>[^/?]*@)?(?P<host>[^/?@]*)(?P<key>.*)",
    re.IGNORECASE | re.DOTALL,
)
# What may stand unescaped in a path. With `%`, a path that is already escaped stays as it is.
_PATH_CHARACTERS = "/%:@!$&'()*+,;="
# Where fsspec's file systems put a file's version, the most telling first.
_STAMP_KEYS = ("ETag", "etag", "generation", "Last-Modified", "LastModified", "mtime")

Item = TypeVar("Item")


class Status(NamedTuple):
    """What a server says of a file."""

    st_size: int
    stamp: str
    """Changes when the file does, if the server tells."""


@dataclass(frozen=True, order=True)
class Url:
    """A file or folder on a server.

    Its text shows no user, password or query. A URL made from it, such as its parent, keeps them.
    """

    scheme: str
    host: str
    key: str
    """The path below the host or bucket, with no slash at either end."""
    user: str = field(default="", repr=False, compare=False)
    """The user and password, with the `@` after them."""
    query: str = field(default="", repr=False, compare=False)
    # Not a cached_property: before Python 3.12, its lock would let one request run at a time.
    _status_cache: list[Status] = field(default_factory=list, init=False, repr=False, compare=False)

    @classmethod
    def parse(cls, text: str) -> "Url":
        """Read a URL as the user typed it, and refuse one whose credentials cannot work."""
        shown = redacted(text)
        if f"?{MARK}" in text or f"{MARK}@" in text:
            raise UsageError(
                f"{shown} lacks its credentials, which loadbench never stores. Give the whole URL."
            )
        parts = _URL.fullmatch(text.strip())
        if not parts:
            raise UsageError(f"{shown} is not a plain URL. Give one such as s3://BUCKET/FOLDER.")
        scheme = parts["scheme"].lower()
        user = parts["user"] or ""
        bucket_has_secret = scheme in ("s3", "gs") and shown != text
        password_has_slash = f"{MARK}@" in shown and not user
        if bucket_has_secret or password_has_slash:
            raise UsageError(
                f"{shown} holds credentials that cannot be given this way. Set them in the "
                "environment, or give a signed https URL."
            )
        key = parts["key"]
        query = ""
        if scheme in WEB_SCHEMES:
            key, _, query = key.partition("?")
        return cls(scheme, parts["host"], key.strip("/"), user, query)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}/{self.key}"

    def __truediv__(self, name: str) -> "Url":
        return replace(self, key=posixpath.join(self.key, name))

    @property
    def name(self) -> str:
        name = posixpath.basename(self.key)
        if self.scheme in WEB_SCHEMES:
            return unquote(name)
        return name

    @property
    def parent(self) -> "Url":
        return replace(self, key=posixpath.dirname(self.key))

    @property
    def parents(self) -> list["Url"]:
        if not self.key:
            return []
        return [self.parent, *self.parent.parents]

    def stat(self) -> Status:
        """Ask for the file's size and version, once. The answer is kept, even through pickling."""
        if not self._status_cache:
            self._status_cache.append(self._request(self._fetch_status))
        return self._status_cache[0]

    def is_file(self) -> bool:
        try:
            self.stat()
        except RefusedError:
            return False
        return True

    def entries(self) -> dict[str, bool]:
        """List a folder's names, and whether each is a folder. A web server needs an index page."""
        listing = self._request(lambda client, url: client.ls(url, detail=True), is_folder=True)
        folder = self._quoted_key or self.host
        is_folder = {}
        for entry in listing:
            path = entry["name"].partition("?")[0].strip("/")
            # An index page also links to places outside its folder.
            if posixpath.dirname(path).endswith(folder):
                is_folder[posixpath.basename(path)] = entry["type"] == "directory"
        return is_folder

    def read(self, offset: int, size: int) -> bytes:
        """Read exactly these bytes in one request, or fewer at the file's end."""
        size = min(size, self.stat().st_size - offset)
        if size <= 0:
            return b""

        def fetch(client: Any, url: str) -> bytes:
            content: bytes = client.cat_file(url, start=offset, end=offset + size)
            if len(content) < size:
                raise ConnectionError  # The request is then made again.
            if len(content) > size:
                raise LoadbenchError(
                    f"the server of {self} ignores range requests. "
                    "Use one that honours them, such as nginx or an object store."
                )
            return content

        return self._request(fetch)

    def read_bytes(self) -> bytes:
        return self.read(0, self.stat().st_size)

    def open(self, mode: str = "rb", buffering: int = -1) -> BinaryIO:
        """Open the file for reading bytes. The arguments are there only to match `Path.open`."""
        return cast(BinaryIO, BlockFile(self.read, self.stat().st_size))

    def _fetch_status(self, client: Any, url: str) -> Status:
        info = client.info(url)
        if info["type"] != "file":
            raise FileNotFoundError
        if info["size"] is None:
            raise LoadbenchError(
                f"the server of {self} does not give its size. Serve it without compression."
            )
        return Status(info["size"], _stamp(info))

    @property
    def _quoted_key(self) -> str:
        if self.scheme in WEB_SCHEMES:
            return quote(self.key, safe=_PATH_CHARACTERS)
        return self.key

    def _request(self, call: Callable[[Any, str], Result], *, is_folder: bool = False) -> Result:
        """Run `call` with the server's file system and the whole URL, secrets included."""
        server = f"{self.scheme}://{self.user}{self.host}"
        url = f"{server}/{self._quoted_key}"
        if is_folder and self.key:
            url += "/"
        if self.query:
            url += f"?{self.query}"
        return request(server, str(self), lambda client: call(client, url))


def _stamp(info: Mapping[str, Any]) -> str:
    for key in _STAMP_KEYS:
        if info.get(key):
            return str(info[key])
    return ""


Location = Path | Url


def map_in_threads(call: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map in threads, for calls that may each wait for a server. The first error ends it."""
    with ThreadPoolExecutor(LOOKUPS) as pool:
        return list(pool.map(call, items))


def sizes(paths: Iterable[Location]) -> list[int]:
    """Look up each file's size in bytes."""
    return map_in_threads(lambda path: path.stat().st_size, paths)


def version(path: Location) -> tuple[str, int, int | str]:
    """Identify a file's content by a value that stays equal for as long as it is unchanged."""
    if isinstance(path, Url):
        return str(path), path.stat().st_size, path.stat().stamp
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns
