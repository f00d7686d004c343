"""Read the structure of a WebDataset tar, and write its index in DALI's format."""

import json
import posixpath
import re
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

from loadbench.data.index import Span
from loadbench.data.listing import is_junk
from loadbench.remote.url import Location, Url
from loadbench.util.errors import LoadbenchError

GZIP_START = b"\x1f\x8b"

_INDEX_COLUMNS = 4  # For each member: its field, offset, size and name.
_PLAIN_WORD = re.compile(r"[\w./-]*", re.ASCII)

ShouldRead = Callable[[str, int], bool]
"""Decides from a member's field and size in bytes whether its content is wanted."""


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    content: bytes = b""


@dataclass(frozen=True)
class TarSample:
    key: str
    fields: dict[str, Member]


def is_gzip(path: Location) -> bool:
    if isinstance(path, Url):
        return path.read(0, len(GZIP_START)) == GZIP_START
    with path.open("rb") as file:
        return file.read(len(GZIP_START)) == GZIP_START


def read_nothing(field: str, size_bytes: int) -> bool:
    return False


def read_everything(field: str, size_bytes: int) -> bool:
    return True


def tar_samples(path: Location, should_read: ShouldRead = read_nothing) -> Iterator[TarSample]:
    """Group adjacent members with the same key into samples, as webdataset does."""
    sample = None
    try:
        with path.open("rb") as stream, tarfile.open(fileobj=stream) as tar:
            for key, field, info in _members(tar):
                if sample is None:
                    sample = TarSample(key, {})
                elif sample.key != key:
                    yield sample
                    sample = TarSample(key, {})
                if field in sample.fields:
                    raise LoadbenchError(
                        f"{path} has {info.name} twice. Write it again, with a key for each sample."
                    )
                content = b""
                if should_read(field, info.size):
                    file = tar.extractfile(info)
                    assert file is not None
                    content = file.read()
                sample.fields[field] = Member(info.name, info.offset_data, info.size, content)
    except (tarfile.TarError, EOFError, zlib.error):
        raise LoadbenchError(
            f"{path} is truncated, damaged or not a tar file. Copy or write it again."
        ) from None
    if sample:
        yield sample


def _members(tar: tarfile.TarFile) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """Yield each file's key, field and header. The first dot in a name ends the key."""
    while info := tar.next():
        folder, name = posixpath.split(info.name)
        stem, _, field = name.partition(".")
        if info.isfile() and field and not is_junk(name):
            yield posixpath.join(folder, stem), field, info
    # tarfile takes a cut or spoilt header for the end; a real end is a block of zeros.
    assert tar.fileobj is not None
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError


def label_of(content: bytes, json_key: str | None) -> int:
    """Parse a label member: a decimal, or the value of `json_key` in a JSON object."""
    if json_key is None:
        return int(content)
    return int(json.loads(content)[json_key])


def index_text(samples: Iterable[dict[str, Member]]) -> str:
    """Write a heading, and then one line for each sample."""
    lines = []
    for fields in samples:
        entries = [
            f"{_escape(field)} {member.offset} {member.size} {_escape(member.name)}"
            for field, member in fields.items()
        ]
        lines.append(" ".join(entries))
    return "\n".join([f"v1.2 {len(lines)}", *lines, ""])


def build_index(path: Location) -> str:
    return index_text(sample.fields for sample in tar_samples(path))


def parse_index_line(line: str) -> dict[str, Span]:
    """Read where each of a sample's fields lies."""
    words = line.split()
    spans = {}
    for start in range(0, len(words), _INDEX_COLUMNS):
        field, offset, size, _ = words[start : start + _INDEX_COLUMNS]
        spans[field] = (int(offset), int(size))
    return spans


def _escape(name: str) -> str:
    """Quote a name where needed, since the index separates its columns with spaces."""
    if _PLAIN_WORD.fullmatch(name):
        return name
    return quote(name, errors="surrogateescape")
