"""Open a split's files with the `datasets` library, which reads only Arrow at random."""

import glob
import hashlib
from pathlib import Path

import datasets

from loadbench.backend import CacheEntry, DatasetRows, cache_dir

# Enough for a sweep's subset and the splits of one dataset. Each is as large as its Parquet files.
KEPT_COPIES = 4


class ImageColumn:
    """A split's encoded images, in `dataset`. No run evicts its files while this object lives."""

    def __init__(self, data: DatasetRows) -> None:
        paths = [table.path for table in data.tables]
        if is_parquet(data):
            copy = CacheEntry(cache_dir() / "datasets" / _copy_name(paths))
            self._lease = copy.lease(lambda draft: _convert(paths, draft), keep=KEPT_COPIES)
            arrow_paths = sorted(copy.path.rglob("*.arrow"))
        else:
            arrow_paths = paths
        parts = [datasets.Dataset.from_file(str(path)) for path in arrow_paths]
        images = datasets.concatenate_datasets(parts).select_columns(data.image_key)
        self.dataset = images.cast_column(data.image_key, datasets.Image(decode=False))


def is_parquet(data: DatasetRows) -> bool:
    return data.tables[0].path.suffix.lower() == ".parquet"


def _copy_name(paths: list[Path]) -> str:
    versions = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(ascii(versions).encode()).hexdigest()[:32]


def _convert(paths: list[Path], folder: Path) -> None:
    """Have the library write its Arrow files, as it does in its own cache for its users."""
    patterns = [glob.escape(str(path)) for path in paths]
    datasets.Dataset.from_parquet(patterns, cache_dir=str(folder))
