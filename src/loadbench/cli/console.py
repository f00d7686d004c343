"""Standard output carries data; standard error carries progress and notices."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from loadbench.util.formatting import duration, printable

if TYPE_CHECKING:
    from loadbench.report.blocks import Block


def show(blocks: "list[Block]", *, compact: bool = False) -> None:
    from loadbench.report.text import render

    terminal = sys.stdout.isatty()
    colour = terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    click.echo(render(blocks, terminal=terminal, colour=colour, compact=compact), nl=False)


def say(text: str) -> None:
    click.echo(printable(text))


def notify(text: str) -> None:
    click.echo(printable(text), err=True)


@contextmanager
def file_progress(title: str, total_files: int) -> Iterator[Callable[[int, int], None]]:
    """A bar of files, MB/s and the time left. In a log, a line for each tenth."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    console, lock, started = Console(stderr=True), threading.Lock(), time.monotonic()
    columns = (title, BarColumn(), MofNCompleteColumn(), "files", "{task.fields[rate]}")
    bar = Progress(*columns, TimeRemainingColumn(), "left", console=console, transient=True)
    task = bar.add_task(title, total=total_files, rate="")
    files = size_bytes = 0

    def advance(more_files: int, more_bytes: int) -> None:
        nonlocal files, size_bytes
        with lock:
            tenth = 10 * files // total_files
            files, size_bytes = files + more_files, size_bytes + more_bytes
            elapsed = time.monotonic() - started + 1e-9
            rate = f"{size_bytes / elapsed / 1e6:,.0f} MB/s"
            if console.is_terminal:
                bar.update(task, completed=files, rate=rate)
            elif 10 * files // total_files > tenth and elapsed > 2:
                left = duration(elapsed * (total_files - files) / files)
                notify(f"{title}: {files:,} of {total_files:,} files, {rate}, {left} left")

    if console.is_terminal:
        bar.start()
    try:
        yield advance
    finally:
        if console.is_terminal:
            bar.stop()
