"""Label a flat validation folder from Kaggle's CSV, however a spreadsheet saved it."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path

from loadbench.data.scan import EXTENSIONS, Skipped, list_folder
from loadbench.data.source import Notify
from loadbench.data.splits import ImageFiles
from loadbench.util.errors import UsageError
from loadbench.util.files import read_user_text

LABEL_FILE = "LOC_val_solution.csv"


def labelled_files(
    folder: Path, label_file: Path, classes: Sequence[str], notify: Notify
) -> ImageFiles:
    """`folder`'s images with their labels. Without `classes`, the CSV's own serve."""
    names = _read(label_file)
    classes = classes or sorted(set(names.values()))
    labels = {name.lower(): label for label, name in enumerate(classes)}
    listing, skipped, samples = list_folder(folder), Skipped(), []
    skipped.add_leftovers("", listing)
    for image in listing.images:
        name = names.get(_key(image))
        if name is None:
            skipped.add(f"images with no row in {LABEL_FILE}", "", [image])
        elif name.lower() in labels:
            samples.append((image, labels[name.lower()]))
        else:
            skipped.add("images of a class that the training split lacks", "", [image])
    if not samples:
        raise UsageError(
            f"{label_file} gives no image in {folder} a known class. "
            "Each row needs an image's name, then the name of a training class folder."
        )
    for note in skipped.notes(folder):
        notify(note)
    return ImageFiles.pack(folder, classes, samples)


def _key(name: str) -> str:
    stem, extension = os.path.splitext(name.lower())
    return stem if extension in EXTENSIONS else name.lower()


def _read(path: Path) -> dict[str, str]:
    """Each image's class: the first word of its PredictionString."""
    lines = [line for line in read_user_text(path).split("\n") if line.strip()]
    # Titles, comments and Excel's "sep=" hint may stand above the heading.
    lines = lines[next((n for n, line in enumerate(lines) if "imageid" in line.lower()), 0) :]
    delimiter = max(",;\t", key=lines[0].count) if lines else ","
    try:
        cells = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [row for row in ([cell.strip() for cell in row] for row in cells) if any(row)]
    except csv.Error as error:
        raise UsageError(f"{path} is not a CSV file: {error}. Download it again.") from None
    heading = [cell.lower() for cell in rows[0]] if rows else []
    image, label = 0, 1
    if {"imageid", "predictionstring"} <= set(heading):
        image, label, rows = heading.index("imageid"), heading.index("predictionstring"), rows[1:]
    names: dict[str, str] = {}
    for row in rows:
        if len(row) <= max(image, label) or not row[label]:
            raise UsageError(
                f"{path} has a row without a class: {delimiter.join(row)[:80]!r}. "
                "Each row needs an ImageId and a PredictionString."
            )
        name = row[label].split()[0]
        if names.setdefault(_key(row[image]), name) != name:
            raise UsageError(f"{path} gives {row[image]} two classes. Remove one of the rows.")
    return names
