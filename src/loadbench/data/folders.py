"""Find the splits of an image folder, from whichever level the user named."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from loadbench.data.labels import LABEL_FILE, labelled_files
from loadbench.data.scan import holds_images, list_folder
from loadbench.data.scan_cache import cached_scan
from loadbench.data.source import SPLIT_NAMES, Notify, Source
from loadbench.data.splits import ImageFiles
from loadbench.util.errors import UsageError

_KAGGLE_LEVELS = ("ILSVRC/Data/CLS-LOC", "Data/CLS-LOC", "CLS-LOC")


def find_folders(path: Path, notify: Notify) -> list[Source]:
    root = next((path / level for level in _KAGGLE_LEVELS if (path / level).is_dir()), path)
    inside = list_folder(root).folders
    if len(inside) == 1 and _split_folders(root / inside[0]):  # As an archive unpacks.
        root /= inside[0]
    splits = _split_folders(root)
    if splits:
        others = (root / name for name in list_folder(root).folders)
        for other in (p for p in others if p not in splits.values() and holds_images(p)):
            if len(splits) == 1:
                (only,) = splits.values()
                raise UsageError(
                    f"{only} could be a split, or a class like {other.name}. If it is a split, "
                    "give its path; if it is a class, rename it."
                )
            notify(f"Left out {other}: it holds images, but is not named like a split.")
        reference = splits.get("train") or next(iter(splits.values()))
    else:
        name = SPLIT_NAMES.get(root.name.lower(), "train")
        splits = {name: root}
        reference = root if name == "train" else _split_folders(root.parent).get("train", root)
    classes = list_folder(reference).folders
    if all(name.isdecimal() for name in classes) and classes != sorted(classes, key=int):
        notify(
            "Classes are labelled in torchvision's order, where 10 comes before 2. "
            "timm's folder reader sorts them as numbers, so its labels differ."
        )
    sources = []
    for name, folder in splits.items():
        label_file = _label_file(folder)
        if list_folder(folder).folders:
            sources.append(_source(name, folder, classes, None, notify))
        elif label_file and name == "validation":
            sources.append(_source(name, folder, classes, label_file, notify))
        elif folder == reference or len(splits) == 1:
            raise _no_classes(folder)
        else:
            notify(f"Left out {folder}: it has no class folders, so its images have no labels.")
    return sources


def _split_folders(root: Path) -> dict[str, Path]:
    """The splits directly in `root`. Empty when its folders are classes, even one named train."""
    folders = list_folder(root).folders
    named = [root / name for name in folders if name.lower() in SPLIT_NAMES]
    if len(named) < len(folders) and not any(list_folder(path).folders for path in named):
        return {}
    splits: dict[str, Path] = {}
    for path in named:
        if (first := splits.setdefault(SPLIT_NAMES[path.name.lower()], path)) != path:
            raise UsageError(
                f"{root} has both {first.name} and {path.name}, which name the same split. "
                "Rename one, or give the path of the split that you mean."
            )
    return splits


def _label_file(folder: Path) -> Path | None:
    candidates = (parent / LABEL_FILE for parent in [folder, *folder.parents][:5])
    return next((path for path in candidates if path.is_file()), None)


def _source(
    split: str, folder: Path, classes: Sequence[str], label_file: Path | None, notify: Notify
) -> Source:
    @cache
    def files() -> ImageFiles:
        if label_file:
            return labelled_files(folder, label_file, classes, notify)
        scan = cached_scan(folder, classes)
        for note in scan.notes:
            notify(note)
        return scan.files

    return Source(split=split, format="folder", path=folder, load=lambda limit: files())


def _no_classes(folder: Path) -> UsageError:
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
