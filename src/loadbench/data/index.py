"""Find or build a shard's index: a text file that says where each sample lies in the shard."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from loadbench.data.manifest import index_name, manifest_folder
from loadbench.remote.failures import RefusedError
from loadbench.remote.url import Location, version
from loadbench.util.cache import cache_dir, cache_key
from loadbench.util.files import write_text

Span = tuple[int, int]
"""An offset and a size in bytes."""
FitsShard = Callable[[str, int], bool]
"""Tells whether an index's last line agrees with the size of its shard in bytes."""


def local_index(shard: Location, build: Callable[[Location], str], fits: FitsShard) -> Path:
    """Get the index that `loadbench shard` wrote, or else one that is built in the cache.

    The result is always a local file: a remote shard's index is copied into the cache.
    """
    cached = cache_dir() / "indexes" / f"{cache_key(*version(shard))}.idx"
    if cached.is_file():
        return cached
    if shipped := _shipped_index(shard, fits):
        path, text = shipped
        if isinstance(path, Path):
            return path
    else:
        text = build(shard)
    cached.parent.mkdir(parents=True, exist_ok=True)
    write_text(cached, text)
    return cached


def count_lines(index: Path) -> int:
    return index.read_bytes().count(b"\n")


def _shipped_index(shard: Location, fits: FitsShard) -> tuple[Location, str] | None:
    """Read our own index, unless its last line shows that the shard has since changed."""
    folder = manifest_folder(shard)
    if folder is None:
        return None
    path = folder / index_name(shard.name)
    with suppress(OSError, RefusedError, ValueError, IndexError):
        text = path.read_bytes().decode()
        if fits(text.splitlines()[-1], shard.stat().st_size):
            return path, text
    return None
