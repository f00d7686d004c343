"""Standard output carries data; standard error carries progress and notices."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click


def printable(text: str) -> str:
    """Text with no control character and no undecodable byte, so that a terminal only shows it."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str) -> None:
    click.echo(printable(text))


def notify(text: str) -> None:
    click.echo(printable(text), err=True)


@contextmanager
def file_progress(title: str, total_files: int) -> Iterator[Callable[[int, int], None]]:
    """A bar of files, MB/s and the time left. In a log, a line for each tenth."""
    import threading
    import time

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    from loadbench.words import duration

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
