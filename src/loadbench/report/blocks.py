"""A report's content, apart from its form. All text in it is plain; each renderer escapes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    tone: Literal["plain", "lead", "notice", "aside"] = "plain"


@dataclass(frozen=True)
class Code:
    text: str
    language: Literal["python", "sh", "toml"] = "sh"


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    """The leading columns, which are aligned left. Figures follow."""
    sortable: bool = False


@dataclass(frozen=True)
class Chart:
    """Only the HTML form draws it."""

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
    title: str
    body: Sequence[Paragraph | Code] = ()


@dataclass(frozen=True)
class Items:
    items: Sequence[Item]
    numbered: bool = False


Block = Heading | Paragraph | Code | Table | Items | Chart | Fold


def without_charts(blocks: Sequence[Block]) -> Iterator[Block]:
    for block in blocks:
        if isinstance(block, Fold) and block.repeats_a_chart:
            yield from block.body
        elif not isinstance(block, Chart):
            yield block
