"""Tell which of a table's columns hold the file names, the labels and the splits."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from loadbench.data import naming
from loadbench.data.listing import EXTENSIONS
from loadbench.data.matching import ImageNames
from loadbench.data.protocol import SPLIT_NAMES, Fields
from loadbench.data.tables import Row
from loadbench.util.errors import UsageError
from loadbench.util.formatting import shortened

# So many rows, spread over the table, decide which column is which.
SAMPLED_ROWS = 500
# A header lies this near the top, below any title and comments.
MAX_TITLE_ROWS = 20
# So many values with no repeat among them are captions or ids, and not classes.
MIN_UNIQUE_VALUES = 16

# Headings without their case and punctuation, the likeliest first.
_IMAGE_HEADINGS = (
    *("filename", "filepath", "filepaths", "imagepath", "path", "file", "imagename"),
    *("image", "img", "imageid", "id", "name"),
)
_LABEL_HEADINGS = (
    *("label", "labels", "class", "classid", "classname", "labelname", "target"),
    *("category", "categoryid", "predictionstring"),
)
_NO_LABEL_HEADINGS = ("text", "caption", "prompt", "url", "width", "height", "size", "")
_FOLD_HEADINGS = ("fold", "kfold", "split", "partition")
_SURE_SPLIT_HEADINGS = ("split", "set", "subset", "partition")
_SPLIT_HEADINGS = (*_SURE_SPLIT_HEADINGS, "dataset", "usage", "phase")
# Columns of yes and no, and the splits that those two stand for.
_SPLIT_SWITCHES = {
    "isvalid": ("validation", "train"),
    "isval": ("validation", "train"),
    "istest": ("test", "train"),
    "istrain": ("train", "test"),
    "istrainingimage": ("train", "test"),
    "istraining": ("train", "test"),
    "isvalidation": ("validation", "train"),
}
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_CLASS_AND_BOX = re.compile(r"[a-zA-Z]\w*( \d+){4}")
_YES = ("1", "1.0", "true", "yes")
_NO = ("0", "0.0", "false", "no", "")


@dataclass(frozen=True)
class Columns:
    """A table's rows below its header, and what its columns hold. Columns count from 0."""

    path: Path
    rows: Sequence[Row]
    header: Row
    """Empty if the table has none."""
    image: int
    labels: tuple[int, ...]
    """One column, or one of 0 and 1 for each class, or none."""
    split: int | None
    is_sure: bool
    """Whether the label's column is known by its heading, and is not merely the one left."""

    @property
    def description(self) -> str:
        if len(self.labels) != 1:
            return str(self.path)
        return f"column {_title(self.header, self.labels[0])} of {self.path}"

    def name_of(self, row: Row) -> str:
        return _cell(row, self.image)

    def label_of(self, row: Row) -> str:
        """Get a row's label as it is written, or "" if it has none."""
        if len(row) > len(self.header) > 0 and any(row[len(self.header) :]):
            raise UsageError(
                f"{self.path} has more cells than headings in the row of {self.name_of(row)}. "
                "Put quotation marks around any label that holds a comma."
            )
        if len(self.labels) == 1:
            label = _cell(row, self.labels[0])
            if " " not in label:
                return label
            if self.label_title == "predictionstring" or _CLASS_AND_BOX.match(label):
                return label.partition(" ")[0]  # ImageNet's boxes follow the class.
            return label
        marked = [self.header[at] for at in self.labels if _cell(row, at).lower() not in _NO]
        if len(marked) > 1:
            raise several_labels(self.path, self.name_of(row), " and ".join(marked))
        return "".join(marked)

    def split_of(self, row: Row) -> str | None:
        """Get a row's split: None with no such column, and "" for a word that names none."""
        if self.split is None:
            return None
        value = _cell(row, self.split)
        heading = _plain(_cell(self.header, self.split))
        switch = _SPLIT_SWITCHES.get(heading) or _SPLIT_SWITCHES.get(f"is{heading}")
        if switch and value.lower() in (*_YES, *_NO):
            return switch[value.lower() not in _YES]
        return naming.split_in(value) or ""

    @cached_property
    def label_title(self) -> str:
        """The heading of the labels' column, if there is one such heading."""
        if len(self.labels) != 1:
            return ""
        return _plain(_cell(self.header, self.labels[0]))

    def split_doubts(self) -> list[str]:
        """Warn of a column of splits that holds codes, whose meaning differs between datasets."""
        others = [at for at in range(len(self.header)) if at not in self.labels]
        if self.split is not None:
            return []
        return [
            f"The column {self.header[at]} of {self.path} does not name the splits, so its rows "
            "are read as one. To divide them, write train, val or test there."
            for at in _with_headings(self.header, others, _SURE_SPLIT_HEADINGS)
            if len(set(_values(self.rows, at))) > 1
        ]

    def no_label_error(self) -> UsageError:
        return UsageError(
            f"{self.path} names the images, but no column is plainly their class. "
            f"Give --label-key with one of: {_titles(self.header, self.rows)}."
        )


def several_labels(path: Path, name: str, labels: str) -> UsageError:
    return UsageError(
        f"{path} gives {name} several labels: {shortened(labels)}. loadbench trains on one class "
        "for each image. Give --label-key with a column that holds one."
    )


def find_columns(
    path: Path, rows: Sequence[Row], images: ImageNames, fields: Fields, classes: Collection[str]
) -> Columns | None:
    """Read a table's shape from its rows and the known classes. None if it names no image."""
    step = max(min(len(rows), len(images.names)) // SAMPLED_ROWS, 1)
    sample = rows[::step]
    width = max(map(len, sample), default=0)
    hits = [_count_images(sample, column, images) for column in range(width)]
    if not any(hits):
        return None
    header, rows = _cut_header(rows, hits.index(max(hits)), images)
    if not rows:
        return None
    sample = rows[::step]
    if fields.image:
        image = _named_column(path, header, sample, fields.image, "--image-key")
    else:
        image = max(range(width), key=lambda at: _image_rank(header, sample, at, hits))
    split = _split_column(header, sample)
    if fields.label:
        label = _named_column(path, header, sample, fields.label, "--label-key")
        if split == label:
            split = None
        return Columns(path, rows, header, image, (label,), split, is_sure=True)

    others = [at for at in range(width) if at not in (image, split) and any(_values(sample, at))]
    headed = _with_headings(header, others, _LABEL_HEADINGS)
    known = [at for at in [*headed, *others] if set(_values(sample, at)) <= set(classes)]
    known = [at for at in known if at in headed or not _is_numeric(sample, at)]
    if known or headed:
        return Columns(path, rows, header, image, ((known or headed)[0],), split, is_sure=True)
    return Columns(path, rows, header, image, _guess(header, sample, others), split, is_sure=False)


def label_candidates(columns: Columns) -> tuple[list[int], bool]:
    """List the columns that could hold classes, and tell whether their headings say so."""
    header = columns.header
    width = len(header or columns.rows[0])
    others = [at for at in range(width) if at not in (columns.image, columns.split)]
    if headed := _with_headings(header, others, _LABEL_HEADINGS):
        return headed, True
    if not header:
        return list(columns.labels), False
    no_labels = _with_headings(header, others, (*_NO_LABEL_HEADINGS, *_FOLD_HEADINGS))
    return [at for at in others if at not in no_labels], False


def has_split_column(rows: Sequence[Row]) -> bool:
    """Tell whether a table that starts with its header gives each row a split."""
    below = rows[1 :: max(len(rows) // SAMPLED_ROWS, 1)]
    return bool(below) and _split_column(rows[0], below) is not None


def _count_images(rows: Sequence[Row], column: int, images: ImageNames) -> int:
    return len({index for name in set(_values(rows, column)) for index in images.find(name)[:1]})


def _image_rank(header: Row, rows: Sequence[Row], column: int, hits: list[int]) -> tuple[int, ...]:
    """Rank a column. Where the files are numbered, one of row numbers matches them too."""
    heading = _plain(_cell(header, column))
    return (
        2 * hits[column] >= max(hits),
        any(value.lower().endswith(EXTENSIONS) for value in _values(rows, column)),
        heading in _IMAGE_HEADINGS[:-2],
        heading not in ("", "index", "unnamed0", *_LABEL_HEADINGS),
        hits[column],
    )


def _cut_header(rows: Sequence[Row], image: int, images: ImageNames) -> tuple[Row, Sequence[Row]]:
    """Part the header, if there is one, from the rows below it. Titles above it are dropped."""
    # pandas heads its index with nothing, and columns that have no names with their numbers.
    if rows[0][1:] and rows[0] == ["", *map(str, range(len(rows[0]) - 1))]:
        return rows[0], rows[1:]
    found = None
    for number, row in enumerate(rows[:MAX_TITLE_ROWS]):
        name = _cell(row, image)
        if images.find(name) or name.lower().endswith(EXTENSIONS):
            break
        if {*map(_plain, row)} & {*_IMAGE_HEADINGS, *_LABEL_HEADINGS} and all(row[1:2]) and row[1:]:
            found = number
            break
        if _reads_as_header(row, rows[number + 1 : number + SAMPLED_ROWS]):
            found = number
    if found is None:
        return [], rows
    return rows[found], rows[found + 1 :]


def _reads_as_header(row: Row, below: Sequence[Row]) -> bool:
    cells = [(at, cell) for at, cell in enumerate(row) if cell]
    if len(cells) < 2 or any(_NUMBER.fullmatch(cell) for _, cell in cells):
        return False
    return not any(cell in _values(below, at) for at, cell in cells)


def _split_column(header: Row, rows: Sequence[Row]) -> int | None:
    for at, heading in enumerate(map(_plain, header)):
        if heading in _SPLIT_SWITCHES:
            return at
        if heading in _SPLIT_HEADINGS and any(map(naming.is_plain_split, set(_values(rows, at)))):
            return at
    columns = list(range(max(map(len, rows))))
    labels = _with_headings(header, columns, _LABEL_HEADINGS)
    for at in columns:
        values = {value.lower() for value in _values(rows, at)} - {""}
        # With no column of labels, one of 0 and 1 that is headed "train" may be a class.
        is_switch = f"is{_plain(_cell(header, at))}" in _SPLIT_SWITCHES
        if labels and is_switch and values <= {*_YES, *_NO}:
            return at
        if at not in labels and len(values) > 1 and values <= SPLIT_NAMES.keys():
            return at
    return None


def _guess(header: Row, rows: Sequence[Row], others: list[int]) -> tuple[int, ...]:
    """Choose the label's column where no heading names it, or none if that is not plain."""
    if header:
        no_labels = _with_headings(header, others, (*_NO_LABEL_HEADINGS, *_FOLD_HEADINGS))
        others = [at for at in others if at not in no_labels]
        marks = {value.lower() for at in others for value in _values(rows, at)}
        if len(others) > 1 and marks <= {*_YES, *_NO}:
            return tuple(others)
    if len(others) > 1 or len(rows) >= MIN_UNIQUE_VALUES:
        others = [at for at in others if len(set(_values(rows, at))) < len(rows)]
    if not header and all(_is_numeric(rows, at) for at in others[1:]):
        return tuple(others[:1])  # Boxes or coarser classes follow the class.
    if len(others) == 1:
        return tuple(others)
    return ()


def _with_headings(header: Row, columns: list[int], headings: Sequence[str]) -> list[int]:
    return [at for wanted in headings for at in columns if _plain(_cell(header, at)) == wanted]


def _named_column(path: Path, header: Row, rows: Sequence[Row], key: str, flag: str) -> int:
    """Find a column by its heading, or by its number from 1."""
    if key in header:
        return header.index(key)
    for at, heading in enumerate(header):
        if heading.casefold() == key.casefold():
            return at
    for at in range(max(map(len, rows))):
        if key == str(at + 1):
            return at
    raise UsageError(f"{path} has no column {key!r}. Give {flag} one of: {_titles(header, rows)}.")


def _titles(header: Row, rows: Sequence[Row]) -> str:
    titles = (_title(header, at) for at in range(len(header or rows[0])))
    return shortened(", ".join(titles), 400)


def _title(header: Row, column: int) -> str:
    return _cell(header, column) or str(column + 1)


def _is_numeric(rows: Sequence[Row], column: int) -> bool:
    return all(_NUMBER.fullmatch(value) for value in _values(rows, column) if value)


def _values(rows: Sequence[Row], column: int) -> Iterable[str]:
    return (_cell(row, column) for row in rows)


def _cell(row: Row, column: int) -> str:
    if column < len(row):
        return row[column]
    return ""


@lru_cache
def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())
