"""`loadbench compare`."""

import json
import re
from pathlib import Path

import click

from loadbench.cli.console import show
from loadbench.util.errors import LoadbenchError, UsageError


@click.command()
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "md", "json"], case_sensitive=False),
    default="text",
    show_default=True,
    help="The comparison's form.",
)
@click.option(
    "--fail-if-slower",
    "limit",
    metavar="PERCENT",
    help="Exit with 1 if B's baseline or best is slower by more than this, beyond the noise.",
)
def compare(a: Path, b: Path, form: str, limit: str | None) -> None:
    """Say what differs between two runs, in speed and in environment.

    A and B are results folders, from `sweep` or from `run --out`.

    \b
    Examples:
      loadbench compare bare-metal/ pod/
      loadbench compare last-week/ today/ --fail-if-slower 5%
    """
    percent = (
        re.fullmatch(r"([0-9]{1,2}(?:\.[0-9]+)?) ?%?", limit.strip()) if limit is not None else None
    )
    if limit is not None and not percent:
        raise UsageError(f"--fail-if-slower is {limit!r}. Give a percentage below 100, such as 5%.")
    from loadbench.analysis import compare as comparing
    from loadbench.report import comparison as words
    from loadbench.report import markdown
    from loadbench.schema.results import load

    result = comparing.compare(load(a), load(b))
    if form == "json":
        click.echo(json.dumps(result.model_dump(), indent=2))
    elif form == "md":
        click.echo(markdown.render(words.blocks(result)).encode(), nl=False)
    else:
        show(words.blocks(result))
    if not percent:
        return
    if result.failures:
        raise LoadbenchError(result.failures[0])
    if result.warnings or not any(each.headline for each in result.differences):
        raise LoadbenchError(
            "the runs are not comparable, so the gate cannot pass. Repeat A's command for B."
        )
    if slower := result.slower_by(float(percent[1]) / 100):
        raise LoadbenchError(f"B is more than {percent[1]}% slower. {words.sentence(slower[0])}")
