"""A file or folder at a URL, with as much of `Path` as recognising and reading shards needs."""

import posixpath
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast
from urllib.parse import quote, unquote

from loadbench.remote.client import WEB, Answer, RefusedError, request
from loadbench.remote.file import BlockFile
from loadbench.util.errors import LoadbenchError, UsageError
from loadbench.util.redact import MARK, redacted

# Small requests at once, so that a thousand shards are looked up in seconds.
LOOKUPS = 16

_PARTS = re.compile(r"([a-z][a-z0-9+.-]*)://([^/?]*@)?([^/?@]*)(.*)", re.IGNORECASE | re.DOTALL)
_STAMPS = ("ETag", "etag", "generation", "Last-Modified", "LastModified", "mtime")

Item = TypeVar("Item")


class Status(NamedTuple):
    st_size: int
    stamp: str
    """Changes when the file does, if the server tells."""


@dataclass(frozen=True, order=True)
class Url:
    """As text it has no user, password or query. Its neighbours inherit them."""

    scheme: str
    host: str
    key: str
    """The path below the host or bucket, with no slash at either end."""
    user: str = field(default="", repr=False, compare=False)
    query: str = field(default="", repr=False, compare=False)
    _known: list[Status] = field(default_factory=list, init=False, repr=False, compare=False)

    @classmethod
    def parse(cls, text: str) -> "Url":
        shown = redacted(text)
        if f"?{MARK}" in text or f"{MARK}@" in text:
            raise UsageError(
                f"{shown} lacks its credentials, which loadbench never stores. Give the whole URL."
            )
        if not (parts := _PARTS.fullmatch(text.strip())):
            raise UsageError(f"{shown} is not a plain URL. Give one such as s3://BUCKET/FOLDER.")
        scheme, user, host, key, query = parts[1].lower(), parts[2] or "", parts[3], parts[4], ""
        if scheme in WEB:
            key, _, query = key.partition("?")
        if (scheme in ("s3", "gs") and shown != text) or (f"{MARK}@" in shown and not user):
            raise UsageError(
                f"{shown} holds credentials that cannot be given this way. Set them in the "
                "environment, or give a signed https URL."
            )
        return cls(scheme, host, key.strip("/"), user, query)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}/{self.key}"

    def __truediv__(self, name: str) -> "Url":
        return replace(self, key=posixpath.join(self.key, name))

    @property
    def name(self) -> str:
        name = posixpath.basename(self.key)
        return unquote(name) if self.scheme in WEB else name

    @property
    def parent(self) -> "Url":
        return replace(self, key=posixpath.dirname(self.key))

    @property
    def parents(self) -> list["Url"]:
        return [self.parent, *self.parent.parents] if self.key else []

    def stat(self) -> Status:
        """Asked once, and kept, even through pickling."""
        if not self._known:  # Before Python 3.12, cached_property would take requests in turn.
            self._known.append(self._request(self._status))
        return self._known[0]

    def is_file(self) -> bool:
        try:
            return bool(self.stat())
        except RefusedError:
            return False

    def entries(self) -> dict[str, bool]:
        """A folder's names, and whether each is a folder. A web server must offer an index page."""
        found = self._request(
            lambda client, place: client.ls(place, detail=True), "/" * bool(self.key)
        )
        places = {each["name"].partition("?")[0].strip("/"): each["type"] for each in found}
        return {
            posixpath.basename(place): kind == "directory"
            for place, kind in places.items()
            if posixpath.dirname(place).endswith(self._quoted_key or self.host)
        }

    def read(self, offset: int, size: int) -> bytes:
        """Exactly these bytes, in one request; fewer only at the file's end."""
        if (size := min(size, self.stat().st_size - offset)) <= 0:
            return b""

        def fetch(client: Any, place: str) -> bytes:
            content: bytes = client.cat_file(place, start=offset, end=offset + size)
            if len(content) < size:
                raise ConnectionError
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
        return cast(BinaryIO, BlockFile(self.read, self.stat().st_size))

    def _status(self, client: Any, place: str) -> Status:
        if (info := client.info(place))["type"] != "file":
            raise FileNotFoundError
        if info["size"] is None:
            raise LoadbenchError(
                f"the server of {self} does not give its size. Serve it without compression."
            )
        return Status(info["size"], str(next(filter(None, map(info.get, _STAMPS)), "")))

    @property
    def _quoted_key(self) -> str:
        return quote(self.key, safe="/%:@!$&'()*+,;=") if self.scheme in WEB else self.key

    def _request(self, call: Callable[[Any, str], Answer], tail: str = "") -> Answer:
        root = f"{self.scheme}://{self.user}{self.host}"
        place = f"{root}/{self._quoted_key}{tail}{'?' * bool(self.query)}{self.query}"
        return request(root, str(self), lambda client: call(client, place))


Location = Path | Url


def side_by_side(call: Callable[[Item], Answer], items: Iterable[Item]) -> list[Answer]:
    """`map`, for calls that may each wait for a server. The first error ends it."""
    with ThreadPoolExecutor(LOOKUPS) as pool:
        return list(pool.map(call, items))


def sizes(paths: Iterable[Location]) -> list[int]:
    return side_by_side(lambda path: path.stat().st_size, paths)


def version(path: Location) -> tuple[str, int, int | str]:
    """Equal for as long as the file is unchanged."""
    if isinstance(path, Url):
        return str(path), *path.stat()
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns
