"""`loadbench verify`."""

import json
from contextlib import closing
from typing import Any

import click

from loadbench.cli.console import show
from loadbench.cli.settings import gather, some_flags
from loadbench.util.errors import LoadbenchError


@click.command()
@some_flags(
    "backend",
    "data_format",
    "image_size",
    "samples",
    "scratch",
    "image_key",
    "label_key",
    "split",
    "seed",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def verify(as_json: bool, **flags: Any) -> None:
    """Check that the backends deliver what the stock pipeline does.

    It compares samples, labels, pixels, crop areas and the shuffle, on up to 1,024 images, and
    fails on a mismatch. Give a folder and its shards together to check the shards against it.

    \b
    Examples:
      loadbench verify imagenet/
      loadbench verify imagenet/ imagenet-shards/ --backend turbo --data-format webdataset
    """
    config = gather("verify", **flags)
    from loadbench.cli.progress import RunProgress
    from loadbench.report.verification import blocks
    from loadbench.verify import session

    with closing(RunProgress()) as progress:
        result = session.verify(config, progress.status)
    if as_json:
        click.echo(json.dumps(result.model_dump(), indent=2))
    else:
        show(blocks(result))
    if failed := [finding.label for finding in result.backends if finding.mismatches]:
        raise LoadbenchError(f"not the same as the stock pipeline: {', '.join(failed)}.")
