"""Image folders: one folder of image files for each class, as torchvision's ImageFolder reads."""

import hashlib
import os
import pickle
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from loadbench import __version__
from loadbench.data import images, storage
from loadbench.data.labels import find_label_file, label_images
from loadbench.data.listing import holds_images, list_folder
from loadbench.data.protocol import SPLIT_NAMES, DataFormat, Sample, Source, Split
from loadbench.data.scan import Scanner
from loadbench.remote.url import Location
from loadbench.schema.data import Format
from loadbench.schema.machine import Storage
from loadbench.util.cache import CacheEntry, cache_dir, cache_key
from loadbench.util.errors import UsageError

# Fewer files than this are listed again in less time than a user notices.
MIN_CACHED_FILES = 20_000
# A folder that changed this recently could change again within the same tick of its timestamp.
SETTLED_NS = 2 * 10**9
# The mean size of this many files is within a few percent of the whole split's.
SIZED_FILES = 1000

_KAGGLE_LEVELS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageFiles(Split):
    """Image files and their labels. Sample `i` is the file `path(i)`, with the label `labels[i]`.

    Paths are packed into one buffer: a list of a million strings would be copied into every
    forked worker, page by page, as their reference counts change.

    Example:
        files = ImageFiles.pack(Path("train"), ["cat", "dog"], [("dog/1.jpg", 1)])
        files.path(0)  # "train/dog/1.jpg"
    """

    format: ClassVar[Format] = "folder"
    remote: ClassVar[bool] = False
    root: Path
    classes: tuple[str, ...]
    labels: NDArray[np.int32]
    _names: bytes
    _offsets: NDArray[np.int64]

    @classmethod
    def pack(
        cls, root: Path, classes: Sequence[str], samples: Iterable[tuple[str, int]]
    ) -> "ImageFiles":
        """Build one from pairs of a path relative to `root` and a label."""
        names = bytearray()
        offsets = [0]
        labels = []
        for name, label in samples:
            names += os.fsencode(name)
            offsets.append(len(names))
            labels.append(label)
        return cls(
            root=root,
            classes=tuple(classes),
            labels=np.array(labels, np.int32),
            _names=bytes(names),
            _offsets=np.array(offsets, np.int64),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        """Get a sample's path relative to `root`."""
        return os.fsdecode(self._names[self._offsets[index] : self._offsets[index + 1]])

    def path(self, index: int) -> str:
        """Get a sample's whole path."""
        return os.path.join(self.root, self.name(index))

    def read(self, index: int) -> bytes:
        """Read a sample's file. Raises `BadImage` if the file itself is at fault."""
        return images.read(self.path(index))

    @property
    def is_one_level_deep(self) -> bool:
        """Whether every file lies directly in its class's folder."""
        return self._names.count(os.fsencode(os.sep)) == len(self)

    def subset(self, indices: Iterable[int]) -> "ImageFiles":
        """Select these samples, in this order. The classes stay as they are."""
        samples = ((self.name(index), int(self.labels[index])) for index in indices)
        return self.pack(self.root, self.classes, samples)

    def files(self) -> Iterator[str]:
        return map(self.path, range(len(self)))

    def contents(self) -> Iterator[Sample]:
        for index, path in enumerate(self.files()):
            yield self.name(index), Path(path).read_bytes(), int(self.labels[index])

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the names and labels, wherever the root lies."""
        parts = (
            self._names,
            self._offsets.tobytes(),
            self.labels.tobytes(),
            ascii(self.classes).encode(),
        )
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def estimate_bytes(self) -> int:
        sizes_bytes = []
        for index in self._evenly_spaced(SIZED_FILES):
            with suppress(OSError):
                sizes_bytes.append(os.path.getsize(self.path(index)))
        if not sizes_bytes:
            return 0
        return round(sum(sizes_bytes) / len(sizes_bytes) * len(self))

    def typical_samples(self, limit: int) -> Iterator[Sample]:
        # The first files would all be of one class.
        return self.subset(self._evenly_spaced(max(limit // 2, 1))[:limit]).contents()

    def probe_storage(self, seed: int) -> Storage:
        return storage.probe_small_files(self.path, len(self), seed)

    def _evenly_spaced(self, count: int) -> range:
        """Pick between `count` and twice as many indices, or all if there are fewer."""
        return range(0, len(self), max(len(self) // count, 1))


class FolderFormat(DataFormat):
    """Finds the splits from whichever level the user named, or says why there are none."""

    description = "an image folder"

    def find_in_folder(self, folder: Location) -> list[Source]:
        if not isinstance(folder, Path):
            return []  # Single images are not streamed.
        root = _unwrap(folder)
        splits = _split_folders(root)
        if splits:
            self._check_side_folders(root, splits)
            class_source = splits.get("train") or next(iter(splits.values()))
        else:
            split = SPLIT_NAMES.get(root.name.lower(), "train")
            splits = {split: root}
            class_source = root
            if split != "train":
                class_source = _split_folders(root.parent).get("train", root)
        classes = self._list_classes(class_source)
        sources = []
        for split, path in splits.items():
            label_file = find_label_file(path)
            if list_folder(path).folders:
                sources.append(self._source(split, path, classes, None))
            elif label_file and split == "validation":
                sources.append(self._source(split, path, classes, label_file))
            elif path == class_source or len(splits) == 1:
                raise _no_classes_error(path)
            else:
                self.notify(
                    f"Left out {path}: it has no class folders, so its images have no labels."
                )
        return sources

    def _check_side_folders(self, root: Path, splits: dict[str, Path]) -> None:
        """Warn of images beside the splits. Beside a single split, they make it doubtful."""
        split_folders = list(splits.values())
        for name in list_folder(root).folders:
            folder = root / name
            if folder in split_folders or not holds_images(folder):
                continue
            if len(split_folders) == 1:
                raise UsageError(
                    f"{split_folders[0]} could be a split, or a class like {name}. If it is a "
                    "split, give its path; if it is a class, rename it."
                )
            self.notify(f"Left out {folder}: it holds images, but is not named like a split.")

    def _list_classes(self, folder: Path) -> list[str]:
        classes = list_folder(folder).folders
        if all(name.isdecimal() for name in classes) and classes != sorted(classes, key=int):
            self.notify(
                "Classes are labelled in torchvision's order, where 10 comes before 2. "
                "timm's folder reader sorts them as numbers, so its labels differ."
            )
        return classes

    def _source(
        self, split: str, folder: Path, classes: Sequence[str], label_file: Path | None
    ) -> Source:
        @cache
        def index() -> ImageFiles:
            if label_file:
                class_names, samples = label_images(folder, label_file, classes, self.notify)
                return ImageFiles.pack(folder, class_names, samples)
            scan = _cached_scan(folder, classes)
            for note in scan.notes:
                self.notify(note)
            return scan.files

        return Source(split=split, format=ImageFiles.format, path=folder, load=lambda _: index())


def _unwrap(folder: Path) -> Path:
    """Go down through Kaggle's levels, and through the one folder that an archive unpacks to."""
    for level in _KAGGLE_LEVELS:
        if (folder / level).is_dir():
            folder /= level
            break
    subfolders = list_folder(folder).folders
    if len(subfolders) == 1 and _split_folders(folder / subfolders[0]):
        return folder / subfolders[0]
    return folder


def _split_folders(root: Path) -> dict[str, Path]:
    """Find the splits directly in `root`: none if its folders are classes, even one named train."""
    subfolders = list_folder(root).folders
    candidates = [root / name for name in subfolders if name.lower() in SPLIT_NAMES]
    has_other_folders = len(candidates) < len(subfolders)
    if has_other_folders and not any(list_folder(path).folders for path in candidates):
        return {}
    splits: dict[str, Path] = {}
    for path in candidates:
        split = SPLIT_NAMES[path.name.lower()]
        if split in splits:
            raise UsageError(
                f"{root} has both {splits[split].name} and {path.name}, which name the same "
                "split. Rename one, or give the path of the split that you mean."
            )
        splits[split] = path
    return splits


def _no_classes_error(folder: Path) -> UsageError:
    listing = list_folder(folder)
    if listing.images:
        return UsageError(
            f"{folder} holds images but no class folders, so they have no labels. "
            "Give the folder above, or sort the images into one folder for each class."
        )
    state = "holds no images or shards" if listing.others else "is empty"
    return UsageError(
        f"{folder} {state}. Give a folder of CLASS/IMAGE files, WebDataset tars or TFRecords."
    )


@dataclass(frozen=True)
class _Scan:
    files: ImageFiles
    notes: list[str]
    folder_times_ns: dict[str, int]

    def is_current(self) -> bool:
        return all(
            os.stat(self.files.root / folder).st_mtime_ns == time_ns
            for folder, time_ns in self.folder_times_ns.items()
        )


def _cached_scan(root: Path, classes: Sequence[str]) -> _Scan:
    """Scan a split. A large one's scan is kept for as long as none of its folders changes."""
    entry = CacheEntry(cache_dir() / "scans" / cache_key(__version__, str(root), tuple(classes)))
    if stored := entry.read():
        with suppress(Exception):  # A folder has gone, or the pickle is another NumPy's.
            cached: _Scan = pickle.loads(stored)
            if cached.is_current():
                return cached
    started_ns = time.time_ns()
    scan = _scan(root, classes)
    settled = max(scan.folder_times_ns.values()) < started_ns - SETTLED_NS
    if len(scan.files) >= MIN_CACHED_FILES and settled:
        entry.offer(pickle.dumps(scan))
    return scan


def _scan(root: Path, classes: Sequence[str]) -> _Scan:
    scanner = Scanner(root)
    files = ImageFiles.pack(root, classes, scanner.samples(classes))
    if len(files) == 0:
        raise UsageError(
            f"{root} has no images in its class folders. Expected CLASS/IMAGE, "
            "with names that end in .jpg, .png or another image format's suffix."
        )
    return _Scan(files, scanner.skipped.notes(root), scanner.folder_times_ns)
