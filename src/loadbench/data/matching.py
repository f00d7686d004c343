"""Find the image file that a table's row names."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from loadbench.data import naming
from loadbench.data.listing import EXTENSIONS


class ImageNames:
    """The images below a folder. A row may leave out their folders, suffixes or leading zeros.

    Attributes:
        names: Their paths, relative to `root`.
        split: The split that the folder is named for, if any.
        notes: What listing the folder passed over.
    """

    def __init__(
        self, root: Path, names: Sequence[str], split: str | None, notes: list[str]
    ) -> None:
        self.notes = notes
        self.root = root
        self.names = names
        self.split = split
        self._by_ending: dict[str, list[int]] = {}
        self._by_path: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            parts = _loose_parts(name)
            self._by_path.setdefault("/".join(parts), []).append(index)
            for start in range(1, len(parts)):
                self._by_ending.setdefault("/".join(parts[start:]), []).append(index)

    def find(self, name: str) -> list[int]:
        """List the images that a name could stand for."""
        parts = _loose_parts(name)
        found = self._find_loosely(parts)
        if len(found) < 2:
            return found
        file_name = name.replace("\\", "/")
        exact = [index for index in found if _ends_alike(self.names[index], file_name)]
        return exact or found

    def _find_loosely(self, parts: list[str]) -> list[int]:
        for start in range(len(parts)):
            ending = "/".join(parts[start:])
            if ending in self._by_path:
                if self._is_other_split(parts[:start]):
                    return []
                return self._by_path[ending]
        return self._by_ending.get("/".join(parts), [])

    def _is_other_split(self, folders: list[str]) -> bool:
        """Tell whether a row's outer folders rule this one out, as test/1.jpg does train."""
        for folder in reversed(folders):
            if self.split and (split := naming.split_in(folder)):
                return split != self.split
        return False


def _without_suffix(name: str) -> str:
    if name.lower().endswith(EXTENSIONS):
        return name.rpartition(".")[0]
    return name


def _loose_parts(name: str) -> list[str]:
    """Cut a path into its parts, and drop all in which a row and its file may differ."""
    name = unicodedata.normalize("NFC", _without_suffix(name)).lower()
    *folders, stem = name.replace("\\", "/").split("/")
    if stem.removesuffix(".0").isdecimal():
        stem = stem.removesuffix(".0").lstrip("0") or "0"
    if not folders:
        return [stem]
    return [*(folder for folder in folders if folder not in ("", ".", "..")), stem]


def _ends_alike(path: str, name: str) -> bool:
    """Tell whether a row's name is a file's exactly, but for outer folders and a suffix."""
    path = "/" + path.replace(os.sep, "/")
    name = "/" + name
    if _without_suffix(name) == name:
        path = _without_suffix(path)
    return path.endswith(name) or name.endswith(path)
