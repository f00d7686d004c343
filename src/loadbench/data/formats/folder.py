"""Image folders, labelled by their class folders as in torchvision, or by a table."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NoReturn

from loadbench.data import naming
from loadbench.data.classes import class_numbers, list_classes
from loadbench.data.doubts import NoLabels, class_doubts, may_be_classes, no_labels_error
from loadbench.data.files import ImageFiles as ImageFiles
from loadbench.data.labels import Labelled, Labeller
from loadbench.data.layout import Layout, Place, find_layout, has_splits_in_classes
from loadbench.data.listing import Skipped, holds_images
from loadbench.data.matching import ImageNames
from loadbench.data.nearby import Table, split_lists, tables_near
from loadbench.data.protocol import DataFormat, Fields, Notify, Source
from loadbench.data.scan import Scanner, cached_scan, quick_count
from loadbench.remote.url import Location
from loadbench.util.errors import UsageError

_DEEPER_LEVELS = ("innermost", "path")
# So many test images that all have one label have it only to fill the column.
MIN_PLACEHOLDERS = 4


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
        self._images = cache(self._list_images)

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
            labeller = self._labeller(split, place, None)
            splits = labeller.read(tables, only_sure=bool(place.classes))
            problems = labeller.problems
            if split in splits or (splits and not problems and not place.classes):
                self._table_labels_training |= place is self._training
                return self._table_sources(place, labeller, splits)
            if labeller.uses_given_table and problems:
                raise problems[-1]
        if not place.classes:
            return self._leave_out(place, problems)
        return self._folder_sources(split, place, tables)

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
        notes = scanner.skipped.notes(place.path)
        return ImageNames(place.path, names, split, notes)

    def _labeller(
        self, split: str, place: Place, class_of: Callable[[str], str] | None
    ) -> Labeller:
        def is_training_image(name: str) -> bool:
            return place is not self._training and bool(self._images(self._training).find(name))

        return Labeller(
            images=self._images(place),
            split=split,
            split_folders=self._layout.split_folders,
            fields=self._fields,
            classes=self._classes,
            is_training_image=is_training_image,
            class_of=class_of,
        )

    def _folder_sources(self, split: str, place: Place, tables: list[Table]) -> list[Source]:
        if not self._classes:
            self._classes = self._folder_classes(place)
        is_whole = not self._layout.split_folders and not self._fields.class_level
        if is_whole and has_splits_in_classes(place):
            return self._inner_sources(place)
        notes = []
        lists = split_lists(tables, self._layout)
        if lists and place.path != self._layout.given:
            labeller = self._labeller(split, place, self._class_of)
            splits = labeller.read(lists, only_sure=False)
            if "train" in splits:
                return self._table_sources(place, labeller, splits)
        elif lists:
            notes.append(
                f"Every image in {place.path} is read, as ImageFolder would, though "
                f"{lists[0].path} may list a split. To read that split, give the folder above."
            )
        if place is self._training and not self._fields.class_level:
            notes += class_doubts(place, tables)
        source = self._source(split, place, partial(self._scanned, place), notes)
        return [replace(source, count=partial(quick_count, place))]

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
            index = partial(self._numbered, place, labels)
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
            return self._numbered(place, {name: self._class_of(name) for name in names})
        if scan.nesting_note and place is self._training and not self._fields.class_level:
            self._notify(scan.nesting_note)
        return scan.files

    def _table_sources(self, place: Place, labeller: Labeller, splits: list[str]) -> list[Source]:
        self._given_table_is_used |= labeller.uses_given_table
        sources = []
        for split in splits:
            is_needed = not self._classes or split == "train" or self._is_only_split(place)
            try:
                labelled = labeller.label(split)
            except UsageError as error:
                if is_needed:
                    raise
                sources.append(self._source(split, place, partial(_raise, error), []))
                continue
            notes = [*labeller.images.notes, *labelled.notes]
            if labelled.labels and not self._classes:
                self._classes = list_classes(labelled.labels.values(), notes.append)
                self._label_heading = labelled.heading
            if not is_needed and (doubt := self._doubt(split, labelled)):
                self._notify(f"Left out the {split} split, {labelled.origin}: {doubt}")
                continue
            if numbers := class_numbers(labelled.labels.values(), self._classes):
                samples = sum(label in numbers for label in labelled.labels.values())
                index = partial(self._numbered, place, labelled.labels)
                sources.append(self._source(split, place, index, notes, labelled.origin, samples))
                continue
            reason = (
                f"no image in {place.path}, {labelled.origin}, has a class of the training split."
            )
            if is_needed:
                raise UsageError(f"{reason} Write the classes' names there, or give --label-key.")
            self._notify(f"Left out the {split} split: {reason}")
        for problem in labeller.problems:
            self._notify(f"Passed over a table: {problem}")
        return sources

    def _doubt(self, split: str, labelled: Labelled) -> str | None:
        """Say why the labels of a split other than the training one are no true labels."""
        headings = {labelled.heading, self._label_heading} - {""}
        if labelled.is_guess and len(headings) > 1:
            return "the training labels have another heading. If both are labels, name them alike."
        is_constant = len(set(labelled.labels.values())) == 1 and len(self._classes) > 1
        if split == "test" and is_constant and len(labelled.labels) >= MIN_PLACEHOLDERS:
            return "every image has the same label, as in a sample submission."
        return None

    def _is_only_split(self, place: Place) -> bool:
        return place is not self._training and len(self._layout.places) == 1

    def _numbered(self, place: Place, labels: dict[str, str]) -> ImageFiles:
        numbers = class_numbers(labels.values(), self._classes)
        skipped = Skipped()
        unknown = [name for name, label in labels.items() if label not in numbers]
        skipped.add("images of a class that the training split lacks", unknown)
        for note in skipped.notes(place.path):
            self._notify(note)
        samples = ((name, numbers[label]) for name, label in labels.items() if label in numbers)
        files = ImageFiles.pack(place.path, self._classes, samples)
        if len(files) == 0:
            raise UsageError(f"{place.path} has none of the training split's classes.")
        return replace(files, is_image_folder=False)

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
            if problems:
                raise problems[0]
            if self._fields.table:
                return []
            raise no_labels_error(place, self._layout.given)
        self._notify(
            f"Left out {place.path}: it has no class folders and no table of labels, so its "
            "images have no labels."
        )
        return []


def _raise(error: UsageError) -> NoReturn:
    raise error
