"""Find the tables that lie beside or above a folder of images."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from loadbench.data import naming
from loadbench.data.columns import has_split_column
from loadbench.data.layout import KAGGLE_LEVELS, Layout, Place
from loadbench.data.listing import list_folder
from loadbench.data.tables import TABLE_SUFFIXES, read_rows
from loadbench.util.errors import UsageError

# More tables than this in one folder are a caption or a list of boxes for each image.
MAX_TABLES_IN_FOLDER = 64
# A table beside sound class folders is judged by its start, since it is seldom needed.
DOUBTED_ROWS = 20_000
# A column of splits may change only at the table's end. A larger one would slow every start.
MAX_DIVIDING_TABLE_BYTES = 20 * 10**6

# CUB-200 numbers its images in one file, and marks the training ones by number in another.
NUMBERED_IMAGES = "images.txt"
NUMBERED_SPLITS = "train_test_split.txt"

# Kaggle's sample submission names every test image, with made-up labels.
_NO_TRUTH = {"submission", "submissions", "pred", "preds", "predictions", "readme", "license"}


@dataclass(frozen=True)
class Table:
    path: Path
    split: str | None
    """The split that its name or its folder gives it to."""
    is_given: bool = False
    """Whether the user named it."""


def files_near(place: Place, given: Path) -> list[Path]:
    """List the files that are not images in a place, above it, and in side folders there."""
    files = []
    for level in _levels(place, given):
        listing = list_folder(level)
        files += [level / name for name in listing.others]
        for name in filter(naming.is_side, listing.folders):
            # Above the user's folder, one such as "cars_labels" may be another dataset's.
            is_ours = level.is_relative_to(given) or naming.is_plain_side(name)
            if is_ours and os.access(level / name, os.R_OK):
                files += [level / name / other for other in list_folder(level / name).others]
    return files


def may_hold_labels(path: Path) -> bool:
    return _NO_TRUTH.isdisjoint(naming.words(path.stem))


def tables_near(place: Place, split: str, given: Path) -> list[Table]:
    """List the files near a split's place that could be tables of its labels."""
    by_folder: dict[Path, list[Path]] = {}
    for path in files_near(place, given):
        if path.suffix.lower() in TABLE_SUFFIXES and may_hold_labels(path):
            by_folder.setdefault(path.parent, []).append(path)
    own = [level for level in _levels(place, given) if naming.split_in(level.name) == split]
    tables = []
    for folder, paths in by_folder.items():
        if len(paths) > MAX_TABLES_IN_FOLDER:
            paths = [path for path in paths if path.suffix.lower() != ".txt"]
        for path in paths[:MAX_TABLES_IN_FOLDER]:
            table_split = naming.split_in(path.stem)
            if split != "train" and own and folder.is_relative_to(own[0]):
                table_split = table_split or split
            tables.append(Table(path, table_split))
    return tables


def split_lists(tables: list[Table], layout: Layout) -> list[Table]:
    """Pick the tables that could divide one set of class folders into splits."""
    if layout.split_folders:
        return []
    if any(table.path.name == NUMBERED_SPLITS for table in tables):
        return [table for table in tables if table.path.name == NUMBERED_IMAGES]
    lists = [table for table in tables if table.split]
    splits = {table.split for table in lists}
    if "train" in splits and len(splits) > 1:
        return sorted(lists, key=lambda table: table.split != "train")
    return [table for table in tables if _divides_images(table.path)]


def _divides_images(path: Path) -> bool:
    with suppress(UsageError, OSError):
        if path.suffix.lower() != ".txt" and path.stat().st_size <= MAX_DIVIDING_TABLE_BYTES:
            return has_split_column(read_rows(path))
    return False


def _levels(place: Place, given: Path) -> list[Path]:
    """List a place and the folders above it, for as long as those belong to the same dataset."""
    levels = [place.path]
    for parent in place.path.parents:
        name = levels[-1].name
        is_inner = naming.is_container(name) or naming.is_plain_split(name)
        is_inner = is_inner or name in (*KAGGLE_LEVELS, parent.name)
        is_unsorted = levels == [place.path] and not place.classes
        if not (is_inner or is_unsorted or parent.is_relative_to(given)):
            break
        if not os.access(parent, os.R_OK):
            break
        levels.append(parent)
    return levels
