"""The kinds of value that flags take, so that all commands check and complete them alike."""

from collections.abc import Callable, Iterable
from typing import Any

import click
from click.shell_completion import CompletionItem

from loadbench.settings.config import whole


def number(least: int = 1, most: int = 10**6, metavar: str = "N") -> dict[str, Any]:
    """Arguments for an option that takes a whole number."""

    def check(context: click.Context, option: click.Parameter, text: str | None) -> int | None:
        return None if text is None else whole(least, most)(text, option.opts[0])

    return {"type": str, "callback": check, "metavar": metavar}


def paths(context: click.Context, option: click.Parameter, start: str) -> list[CompletionItem]:
    return [CompletionItem(start, type="file")]


def words(choices: Callable[[], Iterable[str]]) -> Callable[..., list[str]]:
    """Completes the last item of a list."""

    def complete(context: click.Context, option: click.Parameter, start: str) -> list[str]:
        before, comma, last = start.rpartition(",")
        return [before + comma + word for word in choices() if word.startswith(last)]

    return complete
