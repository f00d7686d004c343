"""Recognise what the user's paths hold."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from pathlib import Path

from braceexpand import UnbalancedBracesError, braceexpand

from loadbench.data.folders import find_folders
from loadbench.data.manifest import MANIFEST_FILE, WORK_FOLDER
from loadbench.data.scan import holds_images, list_folder
from loadbench.data.source import SPLIT_NAMES, Notify, Source
from loadbench.data.tars import is_gzip
from loadbench.data.tfds import (
    INFO_FILE,
    find_records,
    find_tfds,
    find_version_folder,
    is_record_name,
)
from loadbench.data.webdataset import SUFFIXES, Fields, find_tars, listed_tars
from loadbench.errors import UsageError
from loadbench.schema.data import Format

# Far more than the largest public datasets have, and it stops a mistyped range at once.
MAX_SHARDS = 1_000_000


@dataclass(frozen=True)
class Dataset:
    sources: tuple[Source, ...]

    def split(self, name: str, exact: bool = False) -> dict[Format, Source]:
        """A split in each format. Unless `exact`, a dataset's only split serves under any name."""
        names = {source.split for source in self.sources}
        if name not in names and (exact or len(names) > 1):
            raise UsageError(
                f"{self.sources[0].path} has no {name} split, only {', '.join(sorted(names))}. "
                "Give the path of the split to read."
            )
        return {s.format: s for s in self.sources if s.split == name or len(names) == 1}


def open_dataset(
    paths: Sequence[str | os.PathLike[str]], notify: Notify, fields: Fields | None = None
) -> Dataset:
    """Paths may be folders, shard files, globs and brace ranges. Nothing is indexed yet."""
    fields = fields or Fields()
    found = sorted({path for pattern in paths for path in _expand(os.fspath(pattern))})
    found = [path.parent if path.name == INFO_FILE else path for path in found]
    sources = _in_files([path for path in found if not path.is_dir()], fields, notify)
    for folder in filter(Path.is_dir, found):
        sources += _in_folder(folder, fields, notify)
    seen: dict[tuple[str, str], Source] = {}
    for source in sources:
        if (first := seen.setdefault((source.split, source.format), source)) is not source:
            raise UsageError(
                f"{first.path} and {source.path} both hold a {source.split} split in the same "
                "format. Give one dataset at a time."
            )
    return Dataset(tuple(sources))


def _expand(pattern: str) -> list[Path]:
    if not pattern.strip():
        raise UsageError("the data path is empty. Give a folder of images or shards.")
    pattern = os.path.expanduser(pattern)
    if os.path.exists(pattern):
        return [Path(os.path.abspath(pattern))]
    if "://" in pattern:
        raise UsageError("DATA is a URL, and loadbench reads local paths. Mount or copy it first.")
    try:
        names = list(islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1))
    except UnbalancedBracesError:
        names = [pattern]
    if len(names) > MAX_SHARDS:
        raise UsageError(f"{pattern} names more than {MAX_SHARDS:,} shards. Check the range.")
    paths = []
    for name in names:
        if not (matches := [name] if os.path.exists(name) else glob.glob(name)):
            raise _missing(name, in_range=len(names) > 1)
        paths += [Path(os.path.abspath(match)) for match in matches]
    return paths


def _missing(name: str, in_range: bool) -> UsageError:
    if in_range or name.lower().endswith(SUFFIXES):
        return UsageError(f"the shard {name} does not exist. Restore it, or check the path.")
    path = Path(name)
    siblings = os.listdir(path.parent) if path.parent.is_dir() else []
    nearest = get_close_matches(path.name, siblings, n=1)
    hint = f"Did you mean {path.with_name(nearest[0])}?" if nearest else "Check the path."
    return UsageError(f"{name} does not exist. {hint}")


def _in_folder(folder: Path, fields: Fields, notify: Notify) -> list[Source]:
    for level in [folder, *folder.parents][:3]:
        if (level / WORK_FOLDER).is_dir() and not (level / MANIFEST_FILE).exists():
            raise UsageError(
                f"{level} is an unfinished conversion. "
                "Run the same `loadbench shard` command again to finish it."
            )
    listing = list_folder(folder)
    splits = [folder / name for name in listing.folders if name.lower() in SPLIT_NAMES]
    files = [folder / name for name in listing.others + listing.broken_links]
    for split in splits:
        if not (inside := list_folder(split)).folders:
            files += [split / name for name in inside.others + inside.broken_links]
    tars = {path for path in files if path.name.lower().endswith(SUFFIXES)}
    tars |= set(listed_tars(folder)) if tars else set()
    records = [path for path in files if is_record_name(path.name)]
    version = find_version_folder(folder)
    tfds = find_tfds(version, fields, notify) if version else []
    # Archives often lie beside what was extracted from them; the extracted images win.
    if any(map(holds_images, splits if tfds else (folder / name for name in listing.folders))):
        return find_folders(folder, notify)
    shards = tfds + _in_files([*tars, *([] if tfds else records)], fields, notify)
    return shards or find_folders(folder, notify)


def _in_files(paths: Sequence[Path], fields: Fields, notify: Notify) -> list[Source]:
    tars, records = [], []
    for path in sorted(paths):
        if not path.exists():
            raise _missing(str(path), in_range=True)
        if path.name.lower().endswith(SUFFIXES):
            tars.append(path)
        elif is_record_name(path.name):
            records.append(path)
        elif path.is_file() and is_gzip(path):
            tars.append(path)
        else:
            raise UsageError(
                f"{path} is neither a folder, a tar shard nor a TFRecord file. "
                "Give the dataset's folder."
            )
    return (find_tars(tars, fields, notify) if tars else []) + find_records(records, fields, notify)
