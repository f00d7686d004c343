"""Walk a split's class folders in torchvision's order. Reads names only; opens no image."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from loadbench.data.listing import Skipped, list_folder
from loadbench.util.errors import UsageError

# Folders below a class. Real datasets use two or three.
MAX_DEPTH = 32

_Inode = tuple[int, int]
"""A device and an inode number, which identify a folder whatever links lead to it."""


class Scanner:
    """One walk over the class folders in `root`. The attributes fill as `samples` is read."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.skipped = Skipped()
        self.folder_times_ns: dict[str, int] = {}
        """When each folder last changed: the scan holds for as long as these do."""

    def samples(self, classes: Sequence[str]) -> Iterator[tuple[str, int]]:
        """Yield each image's relative path, and the place of its class in `classes`."""
        status = self.root.stat()
        self.folder_times_ns[""] = status.st_mtime_ns
        listing = list_folder(self.root)
        self.skipped.add_leftovers(listing)
        self.skipped.add("images outside any class folder", listing.images)
        labels = {name: label for label, name in enumerate(classes)}
        unknown_classes = [name for name in listing.folders if name not in labels]
        if unknown_classes:
            raise UsageError(
                f"{self.root} has the class {unknown_classes[0]!r}, which the training split "
                "lacks. Rename or remove that folder, or add it to the training split."
            )
        for class_name in listing.folders:
            label = labels[class_name]
            folders = sorted(self._walk(class_name, [(status.st_dev, status.st_ino)]))
            if not any(images for _, images in folders):
                self.skipped.add("empty class folders, which keep their labels,", [class_name])
            for folder, images in folders:
                prefix = folder + os.sep
                for image in images:
                    yield prefix + image, label

    def _walk(self, folder: str, ancestors: list[_Inode]) -> Iterator[tuple[str, list[str]]]:
        """Yield a folder and each one below it, with the names of its images."""
        status = os.stat(self.root / folder)
        inode = (status.st_dev, status.st_ino)
        if status.st_ino and inode in ancestors:  # Some file systems give every folder inode 0.
            self.skipped.add("circular links", [folder])
            return
        depth = len(ancestors) - 1
        if depth > MAX_DEPTH:
            raise UsageError(
                f"{self.root / folder} is nested more than {MAX_DEPTH} folders below its class. "
                "Move its images nearer the class folder."
            )
        self.folder_times_ns[folder] = status.st_mtime_ns
        listing = list_folder(self.root / folder)
        self.skipped.add_leftovers(listing, folder)
        yield folder, listing.images
        for name in listing.folders:
            yield from self._walk(os.path.join(folder, name), [*ancestors, inode])
