"""Recognise what the user's paths hold."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from loadbench.data.folders import find_folders
from loadbench.data.manifest import MANIFEST_FILE, WORK_FOLDER, read_manifest
from loadbench.data.paths import expand, missing
from loadbench.data.scan import Listing, holds_images, list_folder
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
from loadbench.remote.client import RefusedError
from loadbench.remote.url import Location, Url, sizes
from loadbench.schema.data import Format
from loadbench.util.errors import UsageError


@dataclass(frozen=True)
class Dataset:
    sources: tuple[Source, ...]

    @property
    def remote(self) -> bool:
        return isinstance(self.sources[0].path, Url)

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
    """Paths and URLs may be folders, shards, globs and brace ranges. Nothing is indexed yet."""
    fields = fields or Fields()
    found = sorted(expand([os.fspath(pattern) for pattern in paths]))
    found = [path.parent if path.name == INFO_FILE else path for path in found]
    sources = _in_files([path for path in found if not _is_folder(path)], fields, notify)
    for folder in filter(_is_folder, found):
        if isinstance(folder, Url):
            sources += _at_url(folder, fields, notify)
        else:
            sources += _in_folder(folder, fields, notify)
    seen: dict[tuple[str, str], Source] = {}
    for source in sources:
        if (first := seen.setdefault((source.split, source.format), source)) is not source:
            raise UsageError(
                f"{first.path} and {source.path} both hold a {source.split} split in the same "
                "format. Give one dataset at a time."
            )
    return Dataset(tuple(sources))


def _is_folder(path: Location) -> bool:
    if isinstance(path, Path):
        return path.is_dir()
    return not (path.name.lower().endswith(SUFFIXES) or is_record_name(path.name))


def _in_folder(folder: Path, fields: Fields, notify: Notify) -> list[Source]:
    for level in [folder, *folder.parents][:3]:
        if (level / WORK_FOLDER).is_dir() and not (level / MANIFEST_FILE).exists():
            raise UsageError(
                f"{level} is an unfinished conversion. "
                "Run the same `loadbench shard` command again to finish it."
            )
    listing = list_folder(folder)
    tfds, files = _shards_in(folder, listing, fields, notify)
    # Archives often lie beside what was extracted from them; the extracted images win.
    names = (name for name in listing.folders if not tfds or name.lower() in SPLIT_NAMES)
    if any(holds_images(folder / name) for name in names):
        return find_folders(folder, notify)
    return tfds + _in_files(files, fields, notify) or find_folders(folder, notify)


def _at_url(folder: Url, fields: Fields, notify: Notify) -> list[Source]:
    listing = list_folder(folder)
    if WORK_FOLDER in listing.junk and MANIFEST_FILE not in listing.others:
        raise UsageError(f"{folder} is an unfinished conversion. Finish it, and upload it again.")
    tfds, files = _shards_in(folder, listing, fields, notify)
    if sources := tfds + _in_files(files, fields, notify):
        return sources
    try:
        folder.entries()
    except RefusedError as error:
        raise UsageError(
            f"{error} If the folder cannot be listed, name its shards: train-{{000..127}}.tar."
        ) from None
    raise UsageError(
        f"{folder} has no shards, and single images are not streamed. "
        "Convert them with `loadbench shard`, and upload its output."
    )


def _shards_in(
    folder: Location, listing: Listing, fields: Fields, notify: Notify
) -> tuple[list[Source], list[Location]]:
    """The splits of a TFDS dataset, and the other shards in a folder or its split folders."""
    files = [folder / name for name in listing.others + listing.broken_links]
    for split in (folder / name for name in listing.folders if name.lower() in SPLIT_NAMES):
        if not (inside := list_folder(split)).folders:
            files += [split / name for name in inside.others + inside.broken_links]
    tars = {path for path in files if path.name.lower().endswith(SUFFIXES)}
    # A web server may serve a folder's files and list none of them.
    tars |= set(listed_tars(folder)) if tars or (isinstance(folder, Url) and not files) else set()
    version = find_version_folder(folder) or _listed_version(folder)
    tfds = find_tfds(version, fields, notify) if version else []
    return tfds, [*tars, *(path for path in files if not tfds and is_record_name(path.name))]


def _listed_version(folder: Location) -> Location | None:
    """Our own TFDS folder, on a server that lists nothing."""
    if isinstance(folder, Url) and (folder / MANIFEST_FILE).is_file():
        infos = (folder / name for name in read_manifest(folder).files if name.endswith(INFO_FILE))
        return next((info.parent for info in infos if info.is_file()), None)
    return None


def _in_files(paths: Sequence[Location], fields: Fields, notify: Notify) -> list[Source]:
    tars, records = [], []
    sizes(path for path in paths if isinstance(path, Url))  # Finds any that is missing.
    for path in sorted(paths):
        if isinstance(path, Path) and not path.exists():
            raise missing(str(path), in_range=True)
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
