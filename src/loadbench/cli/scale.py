"""`loadbench scale`."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from loadbench.cli.console import notify, show
from loadbench.cli.ranks import leading
from loadbench.cli.settings import gather, require_single_values, settings_flags
from loadbench.util.errors import LoadbenchError, UsageError


@click.command()
@settings_flags("scale")
def scale(out: Path | None, overwrite: bool, trace: bool, nproc: int | None, **flags: Any) -> None:
    """Measure how training scales, and what the network costs.

    Start it under torchrun, or with --nproc. Without DATA it loads nothing, and measures the
    model and the network alone.

    \b
    Examples:
      loadbench scale --nproc 8 --model resnet152
      torchrun --nnodes 2 --nproc-per-node 8 ... -m loadbench scale imagenet/ --link-speed 25Gbit
    """
    config = gather("scale", **flags)
    require_single_values(config)
    if "data" not in config:
        config.setdefault("backend", ["synthetic"])
    with leading(config, nproc) as team:
        if not team:
            raise UsageError(
                "`scale` needs two ranks or more. Start it under torchrun, or add --nproc 2."
            )
        from loadbench.cli.progress import RunProgress
        from loadbench.commands import session
        from loadbench.report import details, forms
        from loadbench.report.document import advise

        out = out or session.new_folder()
        if not overwrite:
            session.refuse_to_overwrite(out)
        with closing(RunProgress()) as progress:
            results = session.execute(config, out, progress, "scale", team=team)
    advice = advise(results)
    forms.write_beside(out, advice, results, trace=trace)
    if not advice.best:
        raise LoadbenchError(f"{advice.problems[0].cause}. {advice.problems[0].remedy}")
    notify("")
    show(details.scaled(advice))
    notify(f"More: {out / 'report.html'}")
