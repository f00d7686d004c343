"""Indexes of shards, in DALI's formats: where each sample lies in its file."""

import hashlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import quote

from loadbench.cache import cache_dir
from loadbench.data.manifest import INDEX_FOLDER, manifest_folder
from loadbench.data.records import record_spans
from loadbench.data.splits import RecordShards, Shard, TarShards
from loadbench.data.tars import Member, tar_samples
from loadbench.errors import LoadbenchError
from loadbench.files import write_text

# A tar ends with two empty blocks, and is padded to a whole record of 20.
_TAR_TAIL_BYTES = 23 * 512
_PLAIN = re.compile(r"[\w./-]*", re.ASCII).fullmatch

Span = tuple[int, int]
"""An offset and a size in bytes."""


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


def count_tar(path: Path) -> int:
    return _tar_index(path).read_bytes().count(b"\n") - 1


def count_records(path: Path) -> int:
    return _record_index(path).read_bytes().count(b"\n")


def _tar_index(path: Path) -> Path:
    def fits(last: list[bytes], size: int) -> bool:
        return 0 < size - int(last[-3]) - int(last[-2]) <= _TAR_TAIL_BYTES

    return _shipped(path, fits) or _cached(
        path, lambda: tar_index_text(sample.fields for sample in tar_samples(path))
    )


def _record_index(path: Path) -> Path:
    return _shipped(path, lambda last, size: int(last[0]) + int(last[1]) == size) or _cached(
        path, lambda: record_index_text(record_spans(path))
    )


def _shipped(path: Path, fits: Callable[[list[bytes], int], bool]) -> Path | None:
    """Our own index, unless its last line shows that the shard has since changed."""
    if not (folder := manifest_folder(path)):
        return None
    index = folder / INDEX_FOLDER / f"{path.name}.idx"
    try:
        return (
            index
            if fits(index.read_bytes().splitlines()[-1].split(), path.stat().st_size)
            else None
        )
    except (OSError, ValueError, IndexError):
        return None


def _cached(path: Path, build: Callable[[], str]) -> Path:
    status = path.stat()
    identity = ascii((str(path.resolve()), status.st_size, status.st_mtime_ns))
    index = cache_dir() / "indexes" / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.idx"
    if not index.is_file():
        index.parent.mkdir(parents=True, exist_ok=True)
        write_text(index, build())
    return index


def _word(name: str) -> str:
    """The index separates its columns with spaces."""
    return name if _PLAIN(name) else quote(name, errors="surrogateescape")
