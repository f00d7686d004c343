"""Label a flat validation folder from Kaggle's CSV, however a spreadsheet saved it."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path

from loadbench.data.listing import EXTENSIONS, Skipped, list_folder
from loadbench.data.protocol import Notify
from loadbench.util.errors import UsageError
from loadbench.util.files import read_user_text

LABEL_FILE = "LOC_val_solution.csv"
# Kaggle keeps the file four folders above ILSVRC/Data/CLS-LOC/val.
MAX_LEVELS_UP = 4

_IMAGE_COLUMN = "imageid"
_CLASS_COLUMN = "predictionstring"


def find_label_file(folder: Path) -> Path | None:
    """Look for the CSV in a folder and above it."""
    for level in [folder, *folder.parents[:MAX_LEVELS_UP]]:
        if (level / LABEL_FILE).is_file():
            return level / LABEL_FILE
    return None


def label_images(
    folder: Path, label_file: Path, classes: Sequence[str], notify: Notify
) -> tuple[Sequence[str], list[tuple[str, int]]]:
    """Return the classes, and each image's name and label. Without `classes`, the CSV's serve."""
    class_by_image = _read_classes(label_file)
    classes = classes or sorted(set(class_by_image.values()))
    labels = {name.lower(): label for label, name in enumerate(classes)}
    listing = list_folder(folder)
    skipped = Skipped()
    skipped.add_leftovers(listing)
    samples = []
    for image in listing.images:
        class_name = class_by_image.get(_image_id(image))
        if class_name is None:
            skipped.add(f"images with no row in {LABEL_FILE}", [image])
        elif class_name.lower() in labels:
            samples.append((image, labels[class_name.lower()]))
        else:
            skipped.add("images of a class that the training split lacks", [image])
    if not samples:
        raise UsageError(
            f"{label_file} gives no image in {folder} a known class. "
            "Each row needs an image's name, then the name of a training class folder."
        )
    for note in skipped.notes(folder):
        notify(note)
    return classes, samples


def _image_id(name: str) -> str:
    """Drop a name's letter case and image extension, in which rows and files may differ."""
    stem, extension = os.path.splitext(name.lower())
    if extension in EXTENSIONS:
        return stem
    return name.lower()


def _read_classes(path: Path) -> dict[str, str]:
    """Map each image to its class: the first word of its PredictionString."""
    rows, delimiter = _read_rows(path)
    if not rows:
        return {}
    image_column = 0
    class_column = 1
    heading = [cell.lower() for cell in rows[0]]
    if _IMAGE_COLUMN in heading and _CLASS_COLUMN in heading:
        image_column = heading.index(_IMAGE_COLUMN)
        class_column = heading.index(_CLASS_COLUMN)
        rows = rows[1:]
    class_by_image: dict[str, str] = {}
    for row in rows:
        if len(row) <= max(image_column, class_column) or not row[class_column]:
            raise UsageError(
                f"{path} has a row without a class: {delimiter.join(row)[:80]!r}. "
                "Each row needs an ImageId and a PredictionString."
            )
        image = row[image_column]
        class_name = row[class_column].split()[0]
        first_class = class_by_image.setdefault(_image_id(image), class_name)
        if first_class != class_name:
            raise UsageError(f"{path} gives {image} two classes. Remove one of the rows.")
    return class_by_image


def _read_rows(path: Path) -> tuple[list[list[str]], str]:
    """Read the rows that are not blank, from the heading on, and detect their delimiter."""
    lines = [line for line in read_user_text(path).split("\n") if line.strip()]
    if not lines:
        return [], ","
    # Titles, comments and Excel's "sep=" hint may stand above the heading.
    for number, line in enumerate(lines):
        if _IMAGE_COLUMN in line.lower():
            lines = lines[number:]
            break
    delimiter = max(",;\t", key=lines[0].count)
    rows = []
    try:
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
            cells = [cell.strip() for cell in row]
            if any(cells):
                rows.append(cells)
    except csv.Error as error:
        raise UsageError(f"{path} is not a CSV file: {error}. Download it again.") from None
    return rows, delimiter
