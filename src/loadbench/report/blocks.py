"""A report's content, apart from its form. All text in it is plain; each renderer escapes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Heading:
    """The title of a section."""

    text: str


@dataclass(frozen=True)
class Paragraph:
    """Running text. A "lead" is the main finding, a "notice" warns, and an "aside" explains."""

    text: str
    tone: Literal["plain", "lead", "notice", "aside"] = "plain"


@dataclass(frozen=True)
class Code:
    """Text to paste, which no renderer wraps."""

    text: str
    language: Literal["python", "sh", "toml"] = "sh"


@dataclass(frozen=True)
class Table:
    """Rows of cells. If every column's name is empty, the table has no heading."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    """The leading columns, which are aligned left. Figures follow."""
    sortable: bool = False


@dataclass(frozen=True)
class Chart:
    """One of the charts in `charts.py`, by name. Only the HTML form draws it."""

    name: str
    caption: str


@dataclass(frozen=True)
class Fold:
    """Content that the HTML form shows on request."""

    title: str
    body: Sequence["Block"]
    open: bool = False
    repeats_a_chart: bool = False
    """Forms without charts then show the body alone."""


@dataclass(frozen=True)
class Item:
    """One entry of a list."""

    title: str
    body: Sequence[Paragraph | Code] = ()


@dataclass(frozen=True)
class Items:
    """A list, with numbers or with bullets."""

    items: Sequence[Item]
    numbered: bool = False

    def marked(self) -> Iterator[tuple[str, Item]]:
        """Pair each item with the number or dash that starts its line in plain text."""
        for number, item in enumerate(self.items, 1):
            if self.numbered:
                yield f"{number}. ", item
            else:
                yield "- ", item


Block = Heading | Paragraph | Code | Table | Items | Chart | Fold


def without_charts(blocks: Sequence[Block]) -> Iterator[Block]:
    """Leave out the charts, and unfold the content that stands in for them."""
    for block in blocks:
        if isinstance(block, Fold) and block.repeats_a_chart:
            yield from block.body
        elif not isinstance(block, Chart):
            yield block
