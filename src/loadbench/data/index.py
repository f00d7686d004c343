"""Indexes of shards, in DALI's formats: where each sample lies in its file."""

import hashlib
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from loadbench.data.manifest import INDEX_FOLDER, manifest_folder
from loadbench.data.records import record_spans
from loadbench.data.splits import RecordShards, Shard, TarShards
from loadbench.data.tars import Member, tar_samples
from loadbench.remote.client import RefusedError
from loadbench.remote.url import Location, version
from loadbench.util.cache import cache_dir
from loadbench.util.errors import LoadbenchError
from loadbench.util.files import write_text

# A tar ends with two empty blocks, and is padded to a whole record of 20.
_TAR_TAIL_BYTES = 23 * 512
_PLAIN = re.compile(r"[\w./-]*", re.ASCII).fullmatch

Span = tuple[int, int]
"""An offset and a size in bytes."""
Fits = Callable[[list[str], int], bool]
"""Whether the words of an index's last line agree with its shard's size."""


def tar_index_text(samples: Iterable[dict[str, Member]]) -> str:
    lines = [
        " ".join(
            f"{_word(field)} {member.offset} {member.size} {_word(member.name)}"
            for field, member in fields.items()
        )
        for fields in samples
    ]
    return "\n".join([f"v1.2 {len(lines)}", *lines, ""])


def record_index_text(spans: Iterable[Span]) -> str:
    return "".join(f"{offset} {size}\n" for offset, size in spans)


def index_path(data: TarShards | RecordShards, shard: Shard) -> Path:
    """A shard's index: the one that `loadbench shard` wrote, or one built in the cache."""
    is_tar = isinstance(data, TarShards)
    path = _tar_index(shard.path) if is_tar else _record_index(shard.path)
    if (found := path.read_bytes().count(b"\n") - is_tar) != shard.samples:
        raise LoadbenchError(
            f"{shard.path} holds {found:,} samples, but its metadata says {shard.samples:,}. "
            "Copy or write the shards again."
        )
    return path


def tar_spans(data: TarShards, shard: Shard) -> list[dict[str, Span]]:
    """Each sample's fields."""
    rows = (line.split() for line in index_path(data, shard).read_text().splitlines()[1:])
    return [
        {row[at]: (int(row[at + 1]), int(row[at + 2])) for at in range(0, len(row), 4)}
        for row in rows
    ]


def count_tar(path: Location) -> int:
    return _tar_index(path).read_bytes().count(b"\n") - 1


def count_records(path: Location) -> int:
    return _record_index(path).read_bytes().count(b"\n")


def _tar_index(path: Location) -> Path:
    return _index(
        path,
        lambda last, size: 0 < size - int(last[-3]) - int(last[-2]) <= _TAR_TAIL_BYTES,
        lambda: tar_index_text(sample.fields for sample in tar_samples(path)),
    )


def _record_index(path: Location) -> Path:
    return _index(
        path,
        lambda last, size: int(last[0]) + int(last[1]) == size,
        lambda: record_index_text(record_spans(path)),
    )


def _index(path: Location, fits: Fits, build: Callable[[], str]) -> Path:
    """Always a local file: a remote shard's index is copied into the cache."""
    name = hashlib.sha256(ascii(version(path)).encode()).hexdigest()[:32]
    if not (cached := cache_dir() / "indexes" / f"{name}.idx").is_file():
        shipped, text = _shipped(path, fits) or (None, build())
        if isinstance(shipped, Path):
            return shipped
        cached.parent.mkdir(parents=True, exist_ok=True)
        write_text(cached, text)
    return cached


def _shipped(path: Location, fits: Fits) -> tuple[Location, str] | None:
    """Our own index and its text, unless its last line shows that the shard has since changed."""
    if folder := manifest_folder(path):
        index = folder / INDEX_FOLDER / f"{path.name}.idx"
        with suppress(OSError, RefusedError, ValueError, IndexError):
            text = index.read_bytes().decode()
            if fits(text.splitlines()[-1].split(), path.stat().st_size):
                return index, text
    return None


def _word(name: str) -> str:
    """The index separates its columns with spaces."""
    return name if _PLAIN(name) else quote(name, errors="surrogateescape")
