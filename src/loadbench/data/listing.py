"""List one folder, and count the entries that are passed over. Reads names only."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from loadbench.data.suffixes import EXTENSIONS as EXTENSIONS
from loadbench.data.suffixes import UNREAD_EXTENSIONS
from loadbench.remote.failures import RefusedError
from loadbench.remote.url import Location, Url

_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "lost+found", "__pycache__"}


@dataclass
class Listing:
    """One folder's entries, sorted."""

    folders: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    junk: list[str] = field(default_factory=list)
    broken_links: list[str] = field(default_factory=list)


def is_junk(name: str) -> bool:
    """Tell whether a file or folder is hidden, or was left by an operating system or a tool."""
    return name.startswith(".") or name.lower() in _SYSTEM_NAMES


def list_folder(folder: Location) -> Listing:
    """Sort a folder's entries by kind."""
    if isinstance(folder, Url):
        return _list_url(folder)
    listing = Listing()
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            if is_junk(name):
                listing.junk.append(name)
            elif entry.is_symlink() and not os.path.exists(entry.path):
                listing.broken_links.append(name)
            elif entry.is_file() and name.lower().endswith(EXTENSIONS):
                listing.images.append(name)
            elif entry.is_dir():
                listing.folders.append(name)
            else:
                listing.others.append(name)
    for names in vars(listing).values():
        names.sort()
    return listing


def _list_url(folder: Url) -> Listing:
    """List a remote folder. One that is refused is empty, and images count among the others."""
    listing = Listing()
    with suppress(RefusedError):
        for name, is_folder in sorted(folder.entries().items()):
            if is_junk(name):
                listing.junk.append(name)
            elif is_folder:
                listing.folders.append(name)
            else:
                listing.others.append(name)
    return listing


def holds_images(folder: Path) -> bool:
    """Tell whether there is an image anywhere below a folder. It stops at the first."""
    pending = [os.fspath(folder)]
    seen = set()
    while pending:
        path = os.path.realpath(pending.pop())
        if path in seen:
            continue
        seen.add(path)
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if is_junk(entry.name):
                    continue
                if entry.name.lower().endswith(EXTENSIONS) and os.path.isfile(entry.path):
                    return True
                if (entry.is_symlink() or entry.is_dir()) and os.path.isdir(entry.path):
                    pending.append(entry.path)
    return False


@dataclass
class Skipped:
    """What was passed over: a count and one example for each cause."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, cause: str, names: Sequence[str], folder: str = "") -> None:
        if names:
            self.counts[cause] += len(names)
            self.examples.setdefault(cause, os.path.join(folder, names[0]))

    def add_leftovers(self, listing: Listing, folder: str = "") -> None:
        """Count the entries that are neither images nor folders."""
        self.add("hidden or system files", listing.junk, folder)
        for name in listing.others:
            if name.lower().endswith(UNREAD_EXTENSIONS):
                self.add("images of a kind that is not read", [name], folder)
            else:
                self.add("files that are not images", [name], folder)
        self.add("broken links", listing.broken_links, folder)

    def notes(self, root: Path) -> list[str]:
        return [
            f"Skipped {cause} in {root}: {number:,}, such as {self.examples[cause]}."
            for cause, number in self.counts.items()
        ]
