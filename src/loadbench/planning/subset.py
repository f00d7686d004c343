"""Check a subset's images, and convert it to shards."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from loadbench.data import images
from loadbench.data.formats import Indexed
from loadbench.data.formats.folder import ImageFiles
from loadbench.data.protocol import Notify
from loadbench.schema.manifest import ShardSettings
from loadbench.shard.convert import convert
from loadbench.util.cache import CacheEntry, Lease, cache_dir, cache_key, evict
from loadbench.util.errors import CacheError, LoadbenchError
from loadbench.util.files import remove
from loadbench.util.formatting import count, size

# Converted subsets that stay in the scratch folder for later runs; older ones go, unless in use.
KEPT_SUBSETS = 4

_IMAGES_FOLDER = "folder"
_SHARDS_FOLDER = "shards"
_TIMING_FILE = "seconds"


@dataclass(frozen=True)
class CheckedFiles:
    usable: Indexed
    """The files that every backend reads alike."""
    left_out: dict[str, str]
    """The path of each other file, and the cause."""
    all_plain_jpeg: bool
    """If not, converting the usable files re-encodes them."""


@dataclass(frozen=True)
class _Verdict:
    cause: str | None
    """What is odd or wrong; None for a plain JPEG."""
    readable: bool
    """Whether the stock pipeline gets the right pixels from it."""


def check_files(files: Indexed) -> CheckedFiles:
    """Decode every file, and leave out those that some backend would misread."""
    with ThreadPoolExecutor() as pool:
        verdicts = list(pool.map(partial(_judge, files), range(len(files))))
    plain = {index for index, verdict in enumerate(verdicts) if verdict.cause is None}
    readable = {index for index, verdict in enumerate(verdicts) if verdict.readable}
    # In a dataset of PNGs, the PNGs are the workload and not an oddity.
    mostly_plain = len(plain) >= len(readable) / 2
    kept = readable
    if mostly_plain:
        kept = plain
    if not kept:
        raise LoadbenchError(
            f"none of the {count(len(files), 'image')} checked can be used: {files.path(0)} is "
            f"{verdicts[0].cause}. Mend the files; `loadbench shard` converts 16-bit images."
        )
    left_out = {
        files.path(index): str(verdict.cause)
        for index, verdict in enumerate(verdicts)
        if index not in kept
    }
    return CheckedFiles(files.subset(sorted(kept)), left_out, all_plain_jpeg=mostly_plain)


def _judge(files: Indexed, index: int) -> _Verdict:
    try:
        data = files.read(index)
        header = images.inspect_image(data)
        images.decode_image(data, at_least=1)
    except images.BadImage as error:
        return _Verdict(str(error), readable=False)
    return _Verdict(header.oddity, readable=not header.stock_misreads)


@dataclass(frozen=True)
class Stage:
    """A copy of some image files, and their shards, side by side on one file system.

    The rows of a Hugging Face dataset stay where they are, as their speed depends on their files.
    """

    root: Path
    files: Indexed
    shards: Path
    convert_s_per_image: float
    lease: Lease


def stage_files(files: Indexed, scratch: Path | None, status: Notify) -> Stage:
    """Copy and convert the files in the scratch folder or the cache, unless another run has."""
    stats = [os.stat(path) for path in files.files()]
    versions = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    name = Path("loadbench-subsets", cache_key(files.fingerprint, versions))
    if scratch:
        entry = CacheEntry(scratch.absolute() / name, moved_by="--scratch")
    else:
        entry = CacheEntry(cache_dir() / name, moved_by="--scratch or LOADBENCH_CACHE")

    def build(draft: Path) -> None:
        settings = ShardSettings()
        copies = 1 + len(settings.formats)
        _make_room(entry, copies * sum(files.file_sizes_bytes()))
        status(f"Converting {count(len(files), 'image')} to shards")
        _copy_and_convert(files, draft, settings)

    lease = Lease(entry)
    root = entry.get(build)
    convert_s = float((root / _TIMING_FILE).read_text())
    return Stage(root, _staged(files, root), root / _SHARDS_FOLDER, convert_s / len(files), lease)


def _staged(files: Indexed, root: Path) -> Indexed:
    if isinstance(files, ImageFiles):
        return replace(files, root=root / _IMAGES_FOLDER)
    return files


def _copy_and_convert(files: Indexed, root: Path, settings: ShardSettings) -> None:
    copied = _staged(files, root)
    if copied is not files:
        for source, target in zip(files.files(), copied.files(), strict=True):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.copyfile(source, target)
    started = time.perf_counter()
    convert({"train": copied}, root / _SHARDS_FOLDER, settings)
    (root / _TIMING_FILE).write_text(str(time.perf_counter() - started))


def _make_room(entry: CacheEntry, needed_bytes: int) -> None:
    """Remove old subsets to leave a place for one more, and check that it fits."""
    home = entry.path.parent
    remove(entry.path)  # If it is there, it is damaged.
    for keep in reversed(range(KEPT_SUBSETS)):
        evict(home, keep)
        free_bytes = shutil.disk_usage(home).free
        if needed_bytes <= free_bytes:
            return
    raise CacheError(
        f"the subset and its shards need {size(needed_bytes)}, and {home} has "
        f"{size(free_bytes)} free. Choose another folder with {entry.moved_by}, or fewer images "
        "with --samples."
    )
