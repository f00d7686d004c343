"""Check a folder's subset, and put it beside its shards."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from loadbench.data import images
from loadbench.data.formats.folder import ImageFiles
from loadbench.data.manifest import MANIFEST_FILE
from loadbench.data.protocol import Notify
from loadbench.schema.manifest import ShardSettings
from loadbench.shard.convert import convert
from loadbench.util.cache import cache_key
from loadbench.util.errors import LoadbenchError
from loadbench.util.files import locked, write_text
from loadbench.util.formatting import count, size

# Converted subsets that stay in the scratch folder for later runs; older ones are removed.
KEPT_SUBSETS = 4


@dataclass(frozen=True)
class CheckedFiles:
    usable: ImageFiles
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


def check_files(files: ImageFiles) -> CheckedFiles:
    """Decode every file, and leave out those that some backend would misread."""
    with ThreadPoolExecutor() as pool:
        verdicts = list(pool.map(_judge, files.files()))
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


def _judge(path: str) -> _Verdict:
    try:
        data = images.read(path)
        header = images.inspect_image(data)
        images.decode_image(data, at_least=1)
    except images.BadImage as error:
        return _Verdict(str(error), readable=False)
    return _Verdict(header.oddity, readable=not header.stock_misreads)


@dataclass(frozen=True)
class Stage:
    """A copy of some image files, and their shards, side by side on one file system."""

    root: Path
    files: ImageFiles

    @property
    def shards(self) -> Path:
        return self.root / "shards"

    @property
    def timing_file(self) -> Path:
        """Holds the seconds that the conversion took. It is written last."""
        return self.root / "seconds"

    def convert_s_per_image(self) -> float:
        return float(self.timing_file.read_text()) / len(self.files)

    def is_complete(self) -> bool:
        paths = [str(self.timing_file), str(self.shards / MANIFEST_FILE), *self.files.files()]
        return all(map(os.path.exists, paths))


def stage_files(files: ImageFiles, scratch: Path, status: Notify) -> Stage:
    """Copy and convert the files in the scratch folder, unless an earlier run has."""
    stats = [os.stat(path) for path in files.files()]
    versions = [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    home = scratch.absolute() / "loadbench-subsets"
    root = home / cache_key(files.fingerprint, versions)
    stage = Stage(root, replace(files, root=root / "folder"))
    home.mkdir(parents=True, exist_ok=True)
    with locked(home, wait=True):
        if stage.is_complete():
            root.touch()  # The least recently used are removed first.
            return stage
        shutil.rmtree(root, ignore_errors=True)
        settings = ShardSettings()
        copies = 1 + len(settings.formats)
        _make_room(home, copies * sum(stat.st_size for stat in stats))
        status(f"Converting {count(len(files), 'image')} to shards")
        for source, target in zip(files.files(), stage.files.files(), strict=True):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            shutil.copyfile(source, target)
        started = time.perf_counter()
        convert({"train": stage.files}, stage.shards, settings)
        write_text(stage.timing_file, str(time.perf_counter() - started))
    return stage


def _make_room(home: Path, needed_bytes: int) -> None:
    """Remove old subsets to leave a place for one more, and check that it fits."""
    newest_first = sorted(home.glob("[!.]*"), key=os.path.getmtime, reverse=True)
    for old in newest_first[KEPT_SUBSETS - 1 :]:
        shutil.rmtree(old, ignore_errors=True)
    free_bytes = shutil.disk_usage(home).free
    if needed_bytes > free_bytes:
        raise LoadbenchError(
            f"the subset and its shards need {size(needed_bytes)}, and {home} has "
            f"{size(free_bytes)} free. Choose another folder with --scratch, or fewer images "
            "with --samples."
        )
