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

# In a terminal, the text follows its width, between what a table needs and what reads easily.
MIN_WIDTH = 40
MAX_WIDTH = 100
# The width of text for a file or a pipe. Tables are made to fit it without folding their figures.
STANDARD_WIDTH = 80

_TONE_STYLES = {"plain": "", "lead": "bold", "notice": "yellow", "aside": "dim"}
_RULE_UNDER_HEADINGS = box.Box("    \n    \n ── \n    \n    \n    \n    \n    \n")


def render(
    blocks: Sequence[Block], *, terminal: bool = False, colour: bool = False, compact: bool = False
) -> str:
    """Write the blocks as text, without their charts.

    With `terminal`, lines fit the terminal's width. With `compact`, only a table has a blank
    line above it.
    """
    width = STANDARD_WIDTH
    if terminal:
        width = min(shutil.get_terminal_size().columns, MAX_WIDTH)
        width = max(width, MIN_WIDTH)
    out = io.StringIO()
    console = Console(
        file=out,
        width=width,
        color_system="standard" if colour else None,
        force_terminal=colour,
        force_jupyter=False,  # Or, in a notebook, it would show the text and write none.
    )
    previous = None
    for block in without_charts(blocks):
        if _needs_blank_line(previous, block, compact):
            console.print()
        _print_block(console, block)
        previous = block
    return "".join(f"{line.rstrip()}\n" for line in out.getvalue().splitlines())


def _needs_blank_line(previous: Block | None, block: Block, compact: bool) -> bool:
    if previous is None or isinstance(previous, Heading):
        return False
    if isinstance(block, Paragraph) and block.tone == "aside":
        return False
    if compact:
        return isinstance(block, Table)
    return True


def _print_block(console: Console, block: Block, indent: str = "") -> None:
    match block:
        case Heading():
            _print_wrapped(console, block.text.upper(), "bold cyan", indent)
        case Paragraph():
            _print_wrapped(console, block.text, _TONE_STYLES[block.tone], indent)
        case Code():  # Never wrapped, so that it can be pasted.
            code = textwrap.indent(printable(block.text), indent + "  ")
            console.print(Text(code, "green"), soft_wrap=True)
        case Fold():
            _print_wrapped(console, f"{block.title}:", "", indent)
            for part in block.body:
                _print_block(console, part)
        case Items():
            _print_items(console, block)
        case Table():
            _print_table(console, block)


def _print_wrapped(console: Console, text: str, style: str, prefix: str) -> None:
    """Print the text after `prefix`, with its further lines indented as far."""
    lines = textwrap.fill(
        printable(text),
        console.width,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )
    console.print(Text(lines, style), soft_wrap=True)


def _print_items(console: Console, items: Items) -> None:
    for mark, item in items.marked():
        title_style = "bold" if item.body else ""
        _print_wrapped(console, item.title, title_style, mark)
        for part in item.body:
            _print_block(console, part, indent=" " * len(mark))


def _print_table(console: Console, table: Table) -> None:
    rich_table = RichTable(
        box=_RULE_UNDER_HEADINGS,
        show_header=any(table.columns),
        show_edge=False,
        pad_edge=False,
        padding=(0, 1, 0, 0),
    )
    figures_fit = console.width >= STANDARD_WIDTH
    for name in table.columns[: table.text_columns]:
        rich_table.add_column(Text(name), justify="left", overflow="fold")
    for name in table.columns[table.text_columns :]:
        rich_table.add_column(Text(name), justify="right", overflow="fold", no_wrap=figures_fit)
    for row in table.rows:
        cells = [Text(printable(cell)) for cell in row]
        rich_table.add_row(*cells)
    console.print(rich_table)
