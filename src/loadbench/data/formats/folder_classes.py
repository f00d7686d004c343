"""Label the splits of an image folder by their class folders."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice

from loadbench.data import naming
from loadbench.data.doubts import class_doubts
from loadbench.data.files import ImageFiles
from loadbench.data.formats.folder_splits import Splits
from loadbench.data.formats.folder_tables import TableLabels
from loadbench.data.layout import Place, has_splits_in_classes, mask_folders
from loadbench.data.nearby import Table, split_lists
from loadbench.data.protocol import Source
from loadbench.data.scan import Scanner, cached_scan, quick_count

_DEEPER_LEVELS = ("innermost", "path")
# So many images are looked for in a table that lies beside sound class folders.
DOUBTED_IMAGES = 20_000


class FolderLabels:
    """Makes the sources of places whose folders name the classes."""

    def __init__(self, splits: Splits, by_tables: TableLabels) -> None:
        self._splits = splits
        self._layout = splits.layout
        self._fields = splits.fields
        self._notify = splits.notify
        self._by_tables = by_tables

    def sources(self, split: str, place: Place, tables: list[Table]) -> list[Source]:
        """Make a place's sources. Its tables may divide it into splits, or cast doubt on it."""
        if not self._splits.classes:
            self._splits.classes = self._folder_classes(place)
        is_whole = not self._layout.split_folders and not self._fields.class_level
        if is_whole and has_splits_in_classes(place):
            return self._inner_sources(place)
        notes = []
        if place is self._splits.training and not self._fields.class_level:
            names = islice(Scanner(place.path, place.ignored).images(), DOUBTED_IMAGES)
            notes += class_doubts(place, tables, names)
        lists = split_lists(tables, self._layout)
        if lists and place.path != self._layout.given:
            reading = self._by_tables.read(split, place, lists, self._class_of)
            if "train" in reading.splits:
                return self._by_tables.sources(place, reading, notes)
        elif lists:
            notes.append(
                f"Every image in {place.path} is read, as ImageFolder would, though "
                f"{lists[0].path} may list a split. To read that split, give the folder above."
            )
        if not self._fields.class_level and (masks := mask_folders(place)):
            return [self._splits.source(split, place, partial(self._unmasked, place, masks), notes)]
        source = self._splits.source(split, place, partial(self._scanned, place), notes)
        return [replace(source, count=partial(quick_count, place))]

    def _unmasked(self, place: Place, masks: list[str]) -> ImageFiles:
        """Leave the masks out of a tree of CLASS/images/ and CLASS/masks/."""
        scan = cached_scan(place, self._splits.classes)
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
            index = partial(self._splits.numbered, _packed(place, labels))
            sources.append(
                self._splits.source(split, place, index, scan.notes, origin, len(labels))
            )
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
        top_folders = place.classes if is_deeper else self._splits.classes
        scan = cached_scan(place, top_folders)
        for note in scan.notes:
            self._notify(note)
        if is_deeper:
            names = map(scan.files.name, range(len(scan.files)))
            return self._splits.numbered(
                _packed(place, {name: self._class_of(name) for name in names})
            )
        if scan.nesting_note and place is self._splits.training and not self._fields.class_level:
            self._notify(scan.nesting_note)
        return scan.files


def _packed(place: Place, labels: dict[str, str]) -> ImageFiles:
    """Pack images whose labels, as written, stand for the classes."""
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels.values()))}
    samples = ((name, numbers[label]) for name, label in labels.items())
    return ImageFiles.pack(place.path, list(numbers), samples)
