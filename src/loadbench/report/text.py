"""Blocks as terminal text."""

import io
import shutil
import textwrap
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from loadbench.report.blocks import (
    Block,
    Code,
    Fold,
    Heading,
    Items,
    Paragraph,
    Table,
    without_charts,
)
from loadbench.util.formatting import printable

MAX_WIDTH = 100
_STYLES = {"plain": "", "lead": "bold", "notice": "yellow", "aside": "dim"}
_RULE_UNDER_HEADINGS = box.Box("    \n    \n ── \n    \n    \n    \n    \n    \n")


def render(
    blocks: Sequence[Block], *, terminal: bool = False, colour: bool = False, compact: bool = False
) -> str:
    out = io.StringIO()
    width = max(min(shutil.get_terminal_size().columns, MAX_WIDTH), 40) if terminal else 80
    console = Console(
        file=out, width=width, color_system="standard" if colour else None, force_terminal=colour
    )
    previous = None
    for block in without_charts(blocks):
        aside = isinstance(block, Paragraph) and block.tone == "aside"
        joined = compact and not isinstance(block, Table)
        if previous and not (aside or joined or isinstance(previous, Heading)):
            console.print()
        _print(console, block)
        previous = block
    return "".join(f"{line.rstrip()}\n" for line in out.getvalue().splitlines())


def _print(console: Console, block: Block, indent: str = "") -> None:
    def wrapped(text: str, style: str, first: str = indent) -> None:
        lines = textwrap.fill(
            printable(text),
            console.width,
            initial_indent=first,
            subsequent_indent=" " * len(first),
            break_long_words=False,
            break_on_hyphens=False,
        )
        console.print(Text(lines, style), soft_wrap=True)

    match block:
        case Heading():
            wrapped(block.text.upper(), "bold cyan")
        case Paragraph():
            wrapped(block.text, _STYLES[block.tone])
        case Code():  # Never wrapped, so that it can be pasted.
            code = textwrap.indent(printable(block.text), indent + "  ")
            console.print(Text(code, "green"), soft_wrap=True)
        case Fold():
            wrapped(f"{block.title}:", "")
            for inner in block.body:
                _print(console, inner)
        case Items():
            for number, item in enumerate(block.items, 1):
                mark = f"{number}. " if block.numbered else "- "
                wrapped(item.title, "bold" if item.body else "", mark)
                for part in item.body:
                    _print(console, part, " " * len(mark))
        case Table():
            headed = any(block.columns)
            table = RichTable(
                box=_RULE_UNDER_HEADINGS,
                show_header=headed,
                show_edge=False,
                pad_edge=False,
                padding=(0, 1, 0, 0),
            )
            for number, name in enumerate(block.columns):
                left = number < block.text_columns
                table.add_column(
                    Text(name),
                    justify="left" if left else "right",
                    overflow="fold",
                    no_wrap=not left and console.width >= 80,
                )
            for row in block.rows:
                table.add_row(*(Text(printable(cell)) for cell in row))
            console.print(table)
