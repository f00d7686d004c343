"""List the images of one split, in torchvision's order. Reads names only; opens no image."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from loadbench.data.splits import ImageFiles
from loadbench.remote.client import RefusedError
from loadbench.remote.url import Location, Url
from loadbench.util.errors import UsageError

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
# Folders below a class. Real datasets use two or three.
MAX_DEPTH = 32

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "lost+found", "__pycache__"}


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


@dataclass
class Listing:
    """One folder's entries, sorted."""

    folders: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    junk: list[str] = field(default_factory=list)
    broken_links: list[str] = field(default_factory=list)


def list_folder(folder: Location) -> Listing:
    """At a URL, a folder that is refused is empty, and its images count among the others."""
    listing = Listing()
    if isinstance(folder, Url):
        with suppress(RefusedError):
            for name, is_folder in sorted(folder.entries().items()):
                usual = listing.folders if is_folder else listing.others
                (listing.junk if is_junk(name) else usual).append(name)
        return listing
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if is_junk(name):
                listing.junk.append(name)
            elif entry.is_symlink() and not os.path.exists(entry.path):
                listing.broken_links.append(name)
            elif entry.is_file() and name.lower().endswith(EXTENSIONS):
                listing.images.append(name)
            else:
                (listing.folders if entry.is_dir() else listing.others).append(name)
    for names in vars(listing).values():
        names.sort()
    return listing


def holds_images(folder: Path) -> bool:
    for _, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if not is_junk(each)]
        if any(each.lower().endswith(EXTENSIONS) for each in names):
            return True
    return False


@dataclass
class Skipped:
    """What a scan passed over: a count and one example for each cause."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, cause: str, folder: str, names: Sequence[str]) -> None:
        if names:
            self.counts[cause] += len(names)
            self.examples.setdefault(cause, os.path.join(folder, names[0]))

    def add_leftovers(self, folder: str, listing: Listing) -> None:
        self.add("hidden or system files", folder, listing.junk)
        self.add("files that are not images", folder, listing.others)
        self.add("broken links", folder, listing.broken_links)

    def notes(self, root: Path) -> list[str]:
        return [
            f"Skipped {cause} in {root}: {number:,}, such as {self.examples[cause]}."
            for cause, number in self.counts.items()
        ]


@dataclass
class Scan:
    files: ImageFiles
    notes: list[str]
    folder_times_ns: dict[str, int]
    """When each folder last changed: the scan holds for as long as these do."""


def scan_split(root: Path, classes: Sequence[str]) -> Scan:
    """The images in `root`'s class folders, labelled by their place in `classes`."""
    skipped, times = Skipped(), {"": root.stat().st_mtime_ns}
    top = list_folder(root)
    skipped.add_leftovers("", top)
    skipped.add("images outside any class folder", "", top.images)
    labels = {name: label for label, name in enumerate(classes)}
    if strangers := [name for name in top.folders if name not in labels]:
        raise UsageError(
            f"{root} has the class {strangers[0]!r}, which the training split lacks. "
            "Rename or remove that folder, or add it to the training split."
        )

    def walk(folder: str, above: tuple[tuple[int, int], ...]) -> Iterator[tuple[str, list[str]]]:
        status = os.stat(root / folder)
        identity = (status.st_dev, status.st_ino)
        if status.st_ino and identity in above:
            skipped.add("circular links", "", [folder])
            return
        if len(above) > MAX_DEPTH + 1:
            raise UsageError(
                f"{root / folder} is nested more than {MAX_DEPTH} folders below its class. "
                "Move its images nearer the class folder."
            )
        times[folder] = status.st_mtime_ns
        listing = list_folder(root / folder)
        skipped.add_leftovers(folder, listing)
        yield folder, listing.images
        for name in listing.folders:
            yield from walk(os.path.join(folder, name), (*above, identity))

    def samples() -> Iterator[tuple[str, int]]:
        status = root.stat()
        for name in top.folders:
            found = sorted(walk(name, ((status.st_dev, status.st_ino),)))
            if not any(images for _, images in found):
                skipped.add("empty class folders, which keep their labels,", "", [name])
            for folder, images in found:
                prefix, label = folder + os.sep, labels[name]
                yield from ((prefix + image, label) for image in images)

    files = ImageFiles.pack(root, classes, samples())
    if not len(files):
        raise UsageError(
            f"{root} has no images in its class folders. Expected CLASS/IMAGE, "
            f"with names that end in {', '.join(EXTENSIONS)}."
        )
    return Scan(files, skipped.notes(root), times)
