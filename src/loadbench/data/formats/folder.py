"""Image folders, labelled by their class folders as in torchvision, or by a table."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from loadbench.data import naming
from loadbench.data.classes import class_numbers, list_classes
from loadbench.data.doubts import NoLabels, class_doubts, may_be_classes, no_labels_error
from loadbench.data.files import ImageFiles as ImageFiles
from loadbench.data.labels import Labelled, Labeller
from loadbench.data.layout import (
    READ_AS_IMAGE_FOLDER,
    Layout,
    Place,
    find_layout,
    has_splits_in_classes,
    mask_folders,
)
from loadbench.data.listing import Skipped, holds_images
from loadbench.data.matching import ImageNames
from loadbench.data.nearby import Table, split_lists, tables_near
from loadbench.data.protocol import DataFormat, Fields, Notify, Source
from loadbench.data.readings import Reading, cached_reading, read_tables
from loadbench.data.scan import Scanner, cached_scan, quick_count
from loadbench.remote.url import Location
from loadbench.util.errors import UsageError

_UNKNOWN = -1
_DEEPER_LEVELS = ("innermost", "path")
# So many test images that all have one label have it only to fill the column.
MIN_PLACEHOLDERS = 4
# So many images are looked for in a table that lies beside sound class folders.
DOUBTED_IMAGES = 20_000


class FolderFormat(DataFormat):
    """Finds the splits from whichever level the user named, or says why there are none."""

    description = "an image folder"

    def find_in_folder(self, folder: Location) -> list[Source]:
        if not isinstance(folder, Path):
            return []  # Single images are not streamed.
        notes: list[str] = []
        try:
            layout = find_layout(folder, notes.append, self.fields.class_level == "top")
            return self._sources(layout, notes)
        except NoLabels:
            notes = []
            layout = find_layout(folder, notes.append, trust_names=True)
            if not may_be_classes(layout):
                raise
        # ImageFolder's users put unlabelled images into one folder, to time or to predict them.
        notes.append(
            f"The folders in {folder} are not named like classes, but nothing there gives other "
            "labels, so they are read as ImageFolder would. If there are labels, give --labels."
        )
        return self._sources(layout, notes)

    def _sources(self, layout: Layout, notes: list[str]) -> list[Source]:
        """Label a layout. What finding it left out is told only if it can be read."""
        sources = _Splits(layout, self.fields, self.notify).sources()
        for note in notes:
            self.notify(note)
        return sources


class _Splits:
    """Labels each split of a layout, by its folders or by a table, with one list of classes."""

    def __init__(self, layout: Layout, fields: Fields, notify: Notify) -> None:
        self._layout = layout
        self._fields = fields
        self._notify = notify
        self._training = layout.outside_training or next(iter(layout.places.values()))
        self._classes: Sequence[str] = ()
        self._table_labels_training = False
        self._given_table_is_used = False
        self._label_heading = ""

    def sources(self) -> list[Source]:
        if self._layout.outside_training:
            self._sources_in("train", self._layout.outside_training)
        sources = []
        for split, place in self._layout.places.items():
            sources += self._sources_in(split, place)
        if self._fields.table and not self._given_table_is_used:
            raise UsageError(
                f"{self._fields.table} names no image in {self._layout.given}. Check that a "
                "column holds the images' file names, and give the folder that holds them."
            )
        return sources

    def _sources_in(self, split: str, place: Place) -> list[Source]:
        if not place.classes and not holds_images(place.path):
            return self._leave_out(place, [])
        tables = self._tables(split, place)
        problems: list[UsageError] = []
        if tables and self._asks_tables(place):
            reading = self._read(split, place, tables, None)
            problems = reading.problems
            if split in reading.splits or (reading.splits and not problems and not place.classes):
                self._table_labels_training |= place is self._training
                return self._table_sources(place, reading, [])
            if reading.uses_given_table and problems:
                raise problems[-1]
        if not place.classes:
            return self._leave_out(place, problems)
        if place is not self._layout.outside_training:
            self._note_unused_tables(place, problems)
        return self._folder_sources(split, place, tables)

    def _note_unused_tables(self, place: Place, problems: list[UsageError]) -> None:
        """Say why the folders label these images, where a table was meant to."""
        for problem in problems:
            self._notify(f"Passed over a table: {problem}")
        start = f"The labels in {place.path} are the folders' names"
        if self._fields.table:
            self._notify(f"{start}, since {self._fields.table} does not label those images.")
        elif self._fields.label:
            self._notify(
                f"{start}, since no table near them gives those images a column "
                f"{self._fields.label!r}. If one elsewhere does, give it as --labels."
            )

    def _tables(self, split: str, place: Place) -> list[Table]:
        tables = tables_near(place, split, self._layout.given)
        if not self._fields.table:
            return tables
        path = Path(os.path.abspath(os.path.expanduser(self._fields.table)))
        if not path.is_file():
            raise UsageError(f"the table of labels {path} is not a file. Check the path.")
        own_split = naming.split_in(path.stem)
        if own_split != "train" and own_split not in self._layout.split_folders:
            own_split = None
        others = [table for table in tables if table.split not in (None, own_split or "train")]
        others = [table for table in others if table.path != path]
        return [Table(path, own_split, is_given=True), *others]

    def _asks_tables(self, place: Place) -> bool:
        """Tell whether a table may label these images. It never overrules plain classes unasked."""
        if not place.classes or self._fields.table or self._fields.label:
            return True
        if place is self._training:
            return place.doubtful and not self._fields.class_level
        return self._table_labels_training

    def _list_images(self, place: Place) -> ImageNames:
        scanner = Scanner(place.path, place.ignored)
        names = list(scanner.images())
        split = None
        if self._layout.split_folders:
            splits = (name for name, own in self._layout.places.items() if own is place)
            split = next(splits, "train")
        images = ImageNames(place.path, names, split)
        images.notes = scanner.skipped.notes(place.path)
        for folder, time_ns in scanner.folder_times_ns.items():
            images.folder_times_ns[place.path / folder] = time_ns
        return images

    def _read(
        self, split: str, place: Place, tables: list[Table], class_of: Callable[[str], str] | None
    ) -> Reading:
        """Label a place by its tables, or with `class_of` only divide it by them."""
        images = cache(self._list_images)

        def is_training_image(name: str) -> bool:
            if place is self._training:
                return False
            return bool(images(self._training).find(name))

        def read() -> Reading:
            labeller = Labeller(
                images=images(place),
                split=split,
                split_folders=self._layout.split_folders,
                fields=self._fields,
                classes=self._classes,
                is_training_image=is_training_image,
                class_of=class_of,
            )
            reading = read_tables(labeller, tables, bool(place.classes) and not class_of)
            if images.cache_info().currsize > 1:
                reading.folder_times_ns.update(images(self._training).folder_times_ns)
            return reading

        layout = (place, self._training, sorted(self._layout.split_folders))
        question = (split, layout, self._fields, tuple(self._classes), bool(class_of))
        return cached_reading(question, tables, read)

    def _folder_sources(self, split: str, place: Place, tables: list[Table]) -> list[Source]:
        if not self._classes:
            self._classes = self._folder_classes(place)
        is_whole = not self._layout.split_folders and not self._fields.class_level
        if is_whole and has_splits_in_classes(place):
            return self._inner_sources(place)
        notes = []
        if place is self._training and not self._fields.class_level:
            names = islice(Scanner(place.path, place.ignored).images(), DOUBTED_IMAGES)
            notes += class_doubts(place, tables, names)
        lists = split_lists(tables, self._layout)
        if lists and place.path != self._layout.given:
            reading = self._read(split, place, lists, self._class_of)
            if "train" in reading.splits:
                return self._table_sources(place, reading, notes)
        elif lists:
            notes.append(
                f"Every image in {place.path} is read, as ImageFolder would, though "
                f"{lists[0].path} may list a split. To read that split, give the folder above."
            )
        if not self._fields.class_level and (masks := mask_folders(place)):
            return [self._source(split, place, partial(self._unmasked, place, masks), notes)]
        source = self._source(split, place, partial(self._scanned, place), notes)
        return [replace(source, count=partial(quick_count, place))]

    def _unmasked(self, place: Place, masks: list[str]) -> ImageFiles:
        """Leave the masks out of a tree of CLASS/images/ and CLASS/masks/."""
        scan = cached_scan(place, self._classes)
        left_out = set(masks)
        kept = []
        for index in range(len(scan.files)):
            class_name, folder, _ = scan.files.name(index).split(os.sep, 2)
            if class_name + os.sep + folder not in left_out:
                kept.append(index)
        for note in scan.notes:
            self._notify(note)
        self._notify(
            f"Left out the masks in {place.path}: {len(scan.files) - len(kept):,}, such as those "
            f"in {masks[0]}. To read them too, as ImageFolder would, give --class-level top."
        )
        return replace(scan.files.subset(kept), is_image_folder=False)

    def _inner_sources(self, place: Place) -> list[Source]:
        """Divide a tree of CLASS/SPLIT/ folders."""
        scan = cached_scan(place, place.classes)
        split_in = cache(naming.split_in)
        splits: dict[str, dict[str, str]] = {"train": {}}
        for name in map(scan.files.name, range(len(scan.files))):
            class_name, folder, _ = name.split(os.sep, 2)
            splits.setdefault(split_in(folder) or "train", {})[name] = class_name
        origin = "with the splits inside the class folders"
        sources = []
        for split, labels in splits.items():
            index = partial(self._numbered, _packed(place, labels))
            sources.append(self._source(split, place, index, scan.notes, origin, len(labels)))
        return sources

    def _folder_classes(self, place: Place) -> Sequence[str]:
        if self._fields.class_level in _DEEPER_LEVELS:
            return sorted({self._class_of(name) for name in self._names_in_classes(place)})
        classes = list(place.classes)
        if all(name.isdecimal() for name in classes) and classes != sorted(classes, key=int):
            self._notify(
                "Classes are labelled in torchvision's order, where 10 comes before 2. "
                "timm's folder reader sorts them as numbers, so its labels differ."
            )
        return classes

    def _class_of(self, name: str) -> str:
        """Name the class of an image by its folders. One in no folder has none."""
        folders = name.split(os.sep)[:-1]
        if self._fields.class_level == "path":
            return "/".join(folders)
        if self._fields.class_level == "innermost":
            return "".join(folders[-1:])
        return "".join(folders[:1])

    def _names_in_classes(self, place: Place) -> list[str]:
        files = cached_scan(place, place.classes).files
        return [files.name(index) for index in range(len(files))]

    def _scanned(self, place: Place) -> ImageFiles:
        is_deeper = self._fields.class_level in _DEEPER_LEVELS
        scan = cached_scan(place, place.classes if is_deeper else self._classes)
        for note in scan.notes:
            self._notify(note)
        if is_deeper:
            names = map(scan.files.name, range(len(scan.files)))
            return self._numbered(_packed(place, {name: self._class_of(name) for name in names}))
        if scan.nesting_note and place is self._training and not self._fields.class_level:
            self._notify(scan.nesting_note)
        return scan.files

    def _table_sources(self, place: Place, reading: Reading, doubts: list[str]) -> list[Source]:
        self._given_table_is_used |= reading.uses_given_table
        sources = []
        for split, labelled in reading.splits.items():
            is_needed = not self._classes or split == "train" or self._is_only_split(place)
            if isinstance(labelled, UsageError):
                if is_needed:
                    raise labelled
                sources.append(self._source(split, place, partial(_raise, labelled), []))
                continue
            files = labelled.files
            notes = [*doubts, *labelled.notes]
            if files.classes and not self._classes:
                self._classes = list_classes(files.classes, notes.append)
                self._label_heading = labelled.heading
            if not is_needed and (doubt := self._doubt(split, labelled)):
                self._notify(f"Left out the {split} split, {labelled.origin}: {doubt}")
                continue
            if samples := int((self._class_numbers(files) != _UNKNOWN).sum()):
                index = partial(self._numbered, files)
                sources.append(self._source(split, place, index, notes, labelled.origin, samples))
                continue
            reason = (
                f"no image in {place.path}, {labelled.origin}, has a class of the training split."
            )
            if is_needed:
                raise UsageError(f"{reason} Write the classes' names there, or give --label-key.")
            self._notify(f"Left out the {split} split: {reason}")
        for problem in reading.problems:
            self._notify(f"Passed over a table: {problem}")
        return sources

    def _doubt(self, split: str, labelled: Labelled) -> str | None:
        """Say why the labels of a split other than the training one are no true labels."""
        headings = {labelled.heading, self._label_heading} - {""}
        if labelled.is_guess and len(headings) > 1:
            return "the training labels have another heading. If both are labels, name them alike."
        is_constant = len(labelled.files.classes) == 1 and len(self._classes) > 1
        if split == "test" and is_constant and len(labelled.files) >= MIN_PLACEHOLDERS:
            return "every image has the same label, as in a sample submission."
        return None

    def _is_only_split(self, place: Place) -> bool:
        return place is not self._training and len(self._layout.places) == 1

    def _class_numbers(self, files: ImageFiles) -> NDArray[np.int32]:
        """Give each image the training split's number for its class."""
        known = class_numbers(files.classes, self._classes)
        numbers = np.array([known.get(label, _UNKNOWN) for label in files.classes], np.int32)
        return numbers[files.labels]

    def _numbered(self, files: ImageFiles) -> ImageFiles:
        labels = self._class_numbers(files)
        files = replace(files, classes=tuple(self._classes), labels=labels, is_image_folder=False)
        if unknown := [files.name(index) for index in np.flatnonzero(labels == _UNKNOWN).tolist()]:
            skipped = Skipped()
            skipped.add("images of a class that the training split lacks", unknown)
            for note in skipped.notes(files.root):
                self._notify(note)
            files = files.subset(np.flatnonzero(labels != _UNKNOWN).tolist())
        if len(files) == 0:
            raise UsageError(f"{files.root} has none of the training split's classes.")
        return files

    def _source(
        self,
        split: str,
        place: Place,
        index: Callable[[], ImageFiles],
        notes: list[str],
        origin: str = "",
        samples: int | None = None,
    ) -> Source:
        @cache
        def load() -> ImageFiles:
            for note in notes:
                self._notify(note)
            return index()

        return Source(
            split=split,
            format=ImageFiles.format,
            path=place.path,
            load=lambda _: load(),
            samples=samples,
            label_origin=origin,
        )

    def _leave_out(self, place: Place, problems: list[UsageError]) -> list[Source]:
        """Pass over a folder whose images have no labels, unless nothing can be read without it."""
        if place is self._layout.outside_training:
            return []
        if place is self._training or self._is_only_split(place):
            if problems and place.path != self._layout.given and not self._fields.table:
                raise UsageError(f"{problems[0]} {READ_AS_IMAGE_FOLDER}")
            if problems:
                raise problems[0]
            if self._fields.table:
                return []
            raise no_labels_error(place, self._layout.given)
        reason = "it has no class folders and no table of labels, so its images have no labels."
        if problems:
            reason = str(problems[0])
        self._notify(f"Left out {place.path}: {reason}")
        return []


def _packed(place: Place, labels: dict[str, str]) -> ImageFiles:
    """Pack images whose labels, as written, stand for the classes."""
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels.values()))}
    samples = ((name, numbers[label]) for name, label in labels.items())
    return ImageFiles.pack(place.path, list(numbers), samples)


def _raise(error: UsageError) -> NoReturn:
    raise error
