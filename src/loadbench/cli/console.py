"""Standard output carries data; standard error carries progress and notices."""

import os
import sys
from typing import TYPE_CHECKING

import click

from loadbench.util.formatting import printable

if TYPE_CHECKING:
    from loadbench.report.blocks import Block


def show(blocks: "list[Block]", *, compact: bool = False) -> None:
    from loadbench.report.text import render

    terminal = sys.stdout.isatty()
    colour = terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    click.echo(render(blocks, terminal=terminal, colour=colour, compact=compact), nl=False)


def emit(text: str) -> None:
    """Write a document as UTF-8, whatever the locale. A file name's other bytes are kept."""
    click.echo(text.encode(errors="surrogateescape"), nl=False)


def say(text: str) -> None:
    click.echo(printable(text))


def notify(text: str) -> None:
    click.echo(printable(text), err=True)
