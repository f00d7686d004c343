"""Give images their labels and their splits from the tables that name them."""

import re
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from loadbench.data.classes import tidy
from loadbench.data.columns import Columns, find_columns, several_labels
from loadbench.data.files import ImageFiles
from loadbench.data.listing import Skipped
from loadbench.data.matching import ImageNames
from loadbench.data.nearby import NUMBERED_IMAGES, NUMBERED_SPLITS, Table
from loadbench.data.protocol import Fields
from loadbench.data.tables import Row, read_rows
from loadbench.util.errors import UsageError

_UNLABELLED = re.compile(r"|-\d+(\.0+)?|nan|NaN|NA|#?N/A|null|NULL")
_FRACTION = re.compile(r"-?\d*[.,]\d+([eE][-+]?\d+)?")
_SEVERAL = re.compile(r"\d+([ ;,]+\d+)+|\[.*\]|.+\|.+")
_NO_ROW = -1

Marks = NDArray[np.bool_]
"""For each of a folder's images, whether it is in some set."""


@dataclass(frozen=True)
class Labelled:
    """One split's images with their labels as written, and where those came from."""

    files: ImageFiles
    """Its classes are the labels as written, in the order in which they first come."""
    origin: str
    notes: list[str]
    heading: str
    """That of the labels' column, if it has one."""
    is_guess: bool
    """Whether that column was merely the one left."""


class _Match:
    """The images that one table names, by split, and their rows."""

    def __init__(self, table: Table, columns: Columns, images: int) -> None:
        self.table = table
        self.columns = columns
        self.members: dict[str, Marks] = {}
        self.skipped = Skipped()
        self.ambiguity: UsageError | None = None
        self._first_rows = array("q", [_NO_ROW]) * images
        self._further_rows: dict[int, list[int]] = {}
        self._checked: dict[tuple[str, ...], str] = {}

    def add(self, split: str, image: int, row_number: int) -> None:
        if split not in self.members:
            self.members[split] = np.zeros(len(self._first_rows), np.bool_)
        self.members[split][image] = True
        if self._first_rows[image] == _NO_ROW:
            self._first_rows[image] = row_number
        else:
            self._further_rows.setdefault(image, []).append(row_number)

    @cached_property
    def images(self) -> Marks:
        marks: Marks = np.array(self._first_rows) != _NO_ROW
        return marks

    @property
    def size(self) -> int:
        return int(self.images.sum())

    @property
    def names_splits(self) -> bool:
        return bool(self.table.split) or self.columns.split is not None

    @cached_property
    def is_signed(self) -> bool:
        """Whether its two classes are -1 and 1. Elsewhere -1 stands for no label."""
        return set(map(self.columns.label_of, self.columns.rows)) == {"-1", "1"}

    def _is_label(self, label: str) -> bool:
        return not _UNLABELLED.fullmatch(label) or (label == "-1" and self.is_signed)

    def label(self, image: int) -> str:
        """Get the label on which an image's rows agree, or "" if they have none."""
        if self._first_rows[image] == _NO_ROW:
            return ""
        columns = self.columns
        row = columns.rows[self._first_rows[image]]
        written: tuple[str, ...] = (columns.label_of(row),)
        if further := self._further_rows.get(image):
            written += tuple(columns.label_of(columns.rows[number]) for number in further)
        if written not in self._checked:
            self._checked[written] = self._check(columns.name_of(row), written)
        return self._checked[written]

    def _check(self, name: str, written: Sequence[str]) -> str:
        path = self.table.path
        labels = {tidy(label): label for label in written if self._is_label(label)}
        if len(labels) > 1:
            first, second, *_ = labels
            raise UsageError(
                f"{path} gives {name} two classes, {first} and {second}. Remove one of the rows."
            )
        for tidied, label in labels.items():
            if _FRACTION.fullmatch(tidied):
                raise UsageError(
                    f"{path} gives {name} the label {label}, which is not a class. "
                    "Give --label-key with a column of names or whole numbers."
                )
            if _SEVERAL.fullmatch(tidied):
                raise several_labels(path, name, label)
            return label
        return ""


@dataclass(kw_only=True)
class Labeller:
    """Puts one folder's images to the tables near it. Call `read`, and then `label`."""

    images: ImageNames
    split: str
    """The folder's own split. Tables may take other splits out of the training folder."""
    split_folders: Collection[str]
    fields: Fields
    classes: Collection[str]
    """The training split's, where they are known."""
    is_training_image: Callable[[str], bool]
    class_of: Callable[[str], str] | None = None
    """Gives an image's class by its path, where the tables only list the splits."""
    problems: list[UsageError] = field(default_factory=list)
    """Why some tables could not be used."""
    _matches: list[_Match] = field(default_factory=list)

    def read(self, tables: Sequence[Table], only_sure: bool) -> list[str]:
        """Read the tables, and list the splits that they label. `only_sure` forbids guesses."""
        for table in tables:
            try:
                match = self._match(table)
            except UsageError as error:
                if table.is_given:
                    raise
                if table.split or table.path.suffix.lower() != ".txt":
                    self.problems.append(error)
                continue
            if match and (table.is_given or not only_sure or _is_sure(match)):
                self._matches.append(match)
        splits = dict.fromkeys(split for match in self._matches for split in match.members)
        for split in list(splits):
            if not self.class_of and not self._labelling(self._best(split)):
                self.problems.append(self._best(split).columns.no_label_error())
                del splits[split]
        return sorted(splits, key=lambda split: split != "train")

    @property
    def uses_given_table(self) -> bool:
        return any(match.table.is_given for match in self._matches)

    def label(self, split: str) -> Labelled:
        """Label the images of one of the splits that `read` listed."""
        chosen = self._best(split)
        source = self._labelling(chosen) or chosen
        if ambiguity := chosen.ambiguity or source.ambiguity:
            raise ambiguity
        notes = [*self.images.notes, *chosen.skipped.notes(self.images.root)]
        skipped = Skipped()
        files = self._files(source, self._members(split, notes), skipped)
        if split == self.split:
            skipped.add(f"images with no row in {chosen.table.path.name}", self._unlisted())
        notes += [*skipped.notes(self.images.root), *self._disagreements(split, chosen)]
        origin = f"labelled by {source.columns.description}"
        if self.class_of:
            origin = f"listed in {chosen.table.path}"
        if not chosen.table.split:
            notes += chosen.columns.split_doubts()
        return Labelled(
            files, origin, notes, source.columns.label_title, not source.columns.is_sure
        )

    def _files(self, source: _Match, members: Marks, skipped: Skipped) -> ImageFiles:
        numbers: dict[str, int] = {}

        def samples() -> Iterator[tuple[str, int]]:
            for index in _marked(members):
                name = self.images.names[index]
                label = self.class_of(name) if self.class_of else source.label(index)
                if label:
                    yield name, numbers.setdefault(label, len(numbers))
                else:
                    skipped.add(f"images with no label in {source.table.path.name}", [name])

        files = ImageFiles.pack(self.images.root, (), samples())
        return replace(files, classes=tuple(numbers))

    def _members(self, split: str, notes: list[str]) -> Marks:
        """Mark a split's images. No image of another split is trained on."""
        chosen = self._best(split)
        members = chosen.members[split]
        if split == "train":
            for other in sorted(self._splits() - {split}):
                shared = members & self._best(other).members[other]
                members = members & ~shared
                if shared.any() and chosen.names_splits:
                    notes.append(
                        f"Left out of training the images that {self._best(other).table.path} "
                        f"lists for {other}: {shared.sum():,}."
                    )
        return members

    def _splits(self) -> set[str]:
        return {split for match in self._matches for split in match.members}

    def _unlisted(self) -> list[str]:
        listed = np.any([self._best(split).members[split] for split in self._splits()], axis=0)
        return [self.images.names[index] for index in _marked(~listed)]

    def _best(self, split: str) -> _Match:
        def rank(match: _Match) -> tuple[int, ...]:
            return (
                match.table.is_given,
                match.names_splits,
                bool(match.columns.labels),
                match.columns.is_sure,
                -len(match.table.path.stem),
                match.size,
            )

        return max((match for match in self._matches if split in match.members), key=rank)

    def _labelling(self, chosen: _Match) -> _Match | None:
        """Find the table with the labels of one that may only list a split's images."""
        if chosen.columns.labels:
            return chosen
        others = [match for match in self._matches if match.columns.labels]
        others = [match for match in others if (match.images & chosen.images).any()]
        return max(others, key=lambda match: (match.columns.is_sure, match.size), default=None)

    def _disagreements(self, split: str, chosen: _Match) -> list[str]:
        if chosen.table.is_given or self.class_of or not chosen.columns.labels:
            return []
        for match in self._matches:
            if match is chosen or not match.columns.labels:
                continue
            shared = _marked(match.images & chosen.members[split])
            with suppress(UsageError):
                if any(tidy(match.label(at)) != tidy(chosen.label(at)) for at in shared):
                    return [
                        f"{match.table.path} gives other labels than {chosen.table.path.name}, "
                        "which is read. To choose, give --labels."
                    ]
        return []

    def _takes(self, split: str) -> bool:
        """Tell whether a split's images can lie in this folder."""
        return split == self.split or (self.split == "train" and split not in self.split_folders)

    def _match(self, table: Table) -> _Match | None:
        if table.split and not self._takes(table.split):
            return None
        columns = find_columns(
            table.path, _rows(table.path), self.images, self.fields, self.classes
        )
        if columns is None:
            return None
        match = _Match(table, columns, len(self.images.names))
        for number, row in enumerate(columns.rows):
            self._place_row(match, number, row)
        if match.members and (table.is_given or self._is_about_these_images(match)):
            return match
        return None

    def _place_row(self, match: _Match, number: int, row: Row) -> None:
        name = match.columns.name_of(row)
        split = match.columns.split_of(row)
        if split == "":
            cause = f"rows of {match.table.path.name} with no known split, for images"
            match.skipped.add(cause, [name])
            return
        split = split or match.table.split
        if split and not self._takes(split):
            return
        found = self.images.find(name)
        if not found:
            if name and not row[0].startswith("#"):
                match.skipped.add(f"rows of {match.table.path.name} with no image", [name])
            return
        # Competitions number their training and their test images alike.
        if not split and self.split != "train" and self.is_training_image(name):
            return
        if len(found) > 1 and not match.ambiguity:
            first, second = (self.images.names[index] for index in found[:2])
            match.ambiguity = UsageError(
                f"{match.table.path} names {name}, which could be {first} or {second} in "
                f"{self.images.root}. Write each image's folder and suffix in the table."
            )
        match.add(split or self.split, found[0], number)

    def _is_about_these_images(self, match: _Match) -> bool:
        """Refuse a table that matches by chance, as a numbered list of classes does 1.jpg."""
        rows = match.columns.rows
        matched = match.size
        if 2 * matched >= len(self.images.names):
            return True
        if 2 * matched < len(rows):
            return False
        if match.names_splits or not all(match.columns.name_of(row).isdecimal() for row in rows):
            return True
        return any(len(set(cells)) < len(rows) for cells in zip(*rows, strict=False))


def _marked(marks: Marks) -> Iterator[int]:
    return compress(count(), marks.tobytes())


def _is_sure(match: _Match) -> bool:
    columns = match.columns
    return columns.is_sure or bool(match.table.split and columns.labels and not columns.header)


def _rows(path: Path) -> Sequence[Row]:
    rows = read_rows(path)
    if path.name == NUMBERED_IMAGES and path.with_name(NUMBERED_SPLITS).is_file():
        marks = {row[0]: row[-1] for row in read_rows(path.with_name(NUMBERED_SPLITS))}
        numbered = (" ".join(row).partition(" ") for row in rows)
        return [["path", "is_train"], *([name, marks.get(key, "")] for key, _, name in numbered)]
    return rows
