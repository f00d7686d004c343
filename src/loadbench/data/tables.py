"""Read a table's rows from CSV, TSV, plain text or JSON Lines, however it was saved."""

import csv
import io
import json
import re
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

from loadbench.data.listing import EXTENSIONS
from loadbench.util.errors import UsageError
from loadbench.util.files import read_user_text
from loadbench.util.formatting import size

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
# Ten million rows of a hundred characters, which is most of ImageNet-21k.
MAX_TABLE_BYTES = 10**9
# Enough to outvote a title and some comments.
SNIFFED_ROWS = 200

Row = list[str]

_DELIMITERS = "\t;,|"
_NAME_WITH_SPACES = re.compile(
    rf"(.+?(?:{'|'.join(map(re.escape, EXTENSIONS))}))(?:\s+(.*))?", re.IGNORECASE
)


def read_rows(path: Path) -> list[Row]:
    """Read the rows that are not blank. The keys of JSON Lines make a first row."""
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".mat", ".parquet"):
        raise UsageError(f"{path} is not a text file. Save its file names and labels as CSV.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise UsageError(
            f"{path} is larger than {size(MAX_TABLE_BYTES)}, the limit for a table of labels. "
            "Keep only its columns of file names and labels."
        )
    text = read_user_text(path).strip("\n")
    if path.suffix.lower() in (".jsonl", ".ndjson") or text.lstrip().startswith("{"):
        return _json_rows(path, text)
    delimiter = _delimiter(text)
    if delimiter is None:
        return _spaced_rows(text)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = [[cell.strip() for cell in row] for row in reader]
    except csv.Error as error:
        raise UsageError(
            f"{path} cannot be read as a table at line {reader.line_num:,}: {error}. "
            "Check its quotation marks, or save it again as CSV."
        ) from None
    return [row for row in rows if any(row)]


def _delimiter(text: str) -> str | None:
    """Choose the delimiter that cuts the most rows into the same number of cells."""
    lines = (line for line in io.StringIO(text[:1_000_000]) if line.strip())
    sample = list(islice((line for line in lines if not line.startswith("#")), SNIFFED_ROWS))
    votes: dict[str, int] = {}
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            rows = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
            widths = Counter(map(len, rows))
            divided = [number for width, number in widths.items() if width > 1]
            if sum(divided) > widths[1] or (divided and delimiter in sample[-1]):
                votes[delimiter] = max(divided)
    return max(votes, key=votes.__getitem__, default=None)


def _spaced_rows(text: str) -> list[Row]:
    """Read lines such as "cat/1.jpg 3", in which names and labels may hold spaces too."""
    rows = []
    for line in map(str.strip, text.split("\n")):
        if not line or line.startswith("#"):
            continue
        if match := _NAME_WITH_SPACES.fullmatch(line):
            rows.append([match[1], *(match[2] or "").split()])
        else:
            rows.append(line.split())
    if len({len(row) for row in rows}) == 1:
        return rows
    return [[row[0], " ".join(row[1:])] for row in rows]


def _json_rows(path: Path, text: str) -> list[Row]:
    records = []
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip() or line.startswith(("#", "//")):
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise UsageError(
                f"line {number:,} of {path} is not a JSON object. Write one object on each "
                'line, as in {"file_name": "1.jpg", "label": "cat"}.'
            )
        records.append(record)
    keys = list({key: None for record in records[:SNIFFED_ROWS] for key in record})
    return [keys, *([_cell(record.get(key)) for key in keys] for record in records)]


def _cell(value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if value is None:
        return ""
    return str(value).strip()
