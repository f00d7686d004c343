"""`loadbench doctor`."""

import json
from contextlib import closing
from typing import Any

import click

from loadbench.cli.console import show
from loadbench.cli.settings import gather, some_flags


@click.command()
@some_flags(
    "workers", "batch_size", "image_size", "samples", "image_key", "label_key", "split", knobs=False
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def doctor(as_json: bool, **flags: Any) -> None:
    """Check the machine and the data, with no training.

    Give your job's workers and batch size to check /dev/shm against them.

    \b
    Example:
      loadbench doctor imagenet/ --workers 16 --batch-size 256
    """
    config = gather("doctor", **flags)
    from loadbench.cli.progress import RunProgress
    from loadbench.commands.doctor import examine
    from loadbench.report.blocks import Item, Items, Paragraph, Table

    with closing(RunProgress()) as progress:
        findings = examine(config, progress.status)
    if as_json:
        listed = [finding.model_dump() for finding in findings]
        click.echo(json.dumps({"report_version": 1, "findings": listed}, indent=2))
        return
    rows = [["fix" if each.fix else "ok", each.topic, each.text] for each in findings]
    fixes = [Item(f"{each.topic}: {each.fix}") for each in findings if each.fix]
    show(
        [
            Table(["", "", ""], rows, text_columns=3),
            Items(fixes) if fixes else Paragraph("Nothing to fix."),
        ]
    )
