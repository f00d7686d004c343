"""Image files in formats that DALI has no decoder for, such as GIF and AVIF."""

import hashlib
import os
import random
from pathlib import Path

from PIL import Image

from loadbench.backend import CacheEntry, EncodedImage, ImageFiles, cache_dir

FOREIGN_SUFFIXES = (
    ".gif",
    ".avif",
    ".avifs",
    ".pfm",
    ".dib",
    ".pcx",
    ".qoi",
    ".ras",
    ".sgi",
    ".tga",
)
# Enough names to tell the share of such files within a few percent.
SAMPLED_NAMES = 2000


def is_mostly_foreign(files: ImageFiles) -> bool:
    """Tell whether most files would need a copy, so that DALI would not be reading the dataset."""
    indices = random.Random(0).sample(range(len(files)), min(len(files), SAMPLED_NAMES))
    foreign = sum(_is_foreign(files.name(index)) for index in indices)
    return foreign > len(indices) / 2


def decodable_path(path: str) -> str:
    """Give the path itself, or that of a PNG in the cache with the same pixels."""
    if not _is_foreign(path):
        return path

    def write_png(draft: Path) -> None:
        pixels = EncodedImage(content, path).decode()
        Image.fromarray(pixels).save(draft, "PNG", compress_level=1)

    content = Path(path).read_bytes()
    name = f"{hashlib.sha256(content).hexdigest()[:32]}.png"
    return os.fspath(CacheEntry(cache_dir() / "png-copies" / name).get(write_png))


def _is_foreign(path: str) -> bool:
    return path.lower().endswith(FOREIGN_SUFFIXES)
