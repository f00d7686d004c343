"""`loadbench run`."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from loadbench.cli.console import notify, show
from loadbench.cli.ranks import leading
from loadbench.cli.settings import gather, require_single_values, settings_flags
from loadbench.util.errors import UserCodeError


@click.command()
@settings_flags("run")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def run(
    out: Path | None, overwrite: bool, trace: bool, nproc: int | None, as_json: bool, **flags: Any
) -> None:
    """Measure one configuration. With no flags, the stock pipeline.

    \b
    Examples:
      loadbench run imagenet/ --loader-only
      loadbench run imagenet/ --backend dali --workers 8 --amp fp16 --json
    """
    config = gather("run", **flags)
    require_single_values(config)
    from loadbench.cli.progress import RunProgress
    from loadbench.commands import session
    from loadbench.report import details, forms
    from loadbench.report.document import advise

    with leading(config, nproc) as team, closing(RunProgress()) as progress:
        out = out or (session.new_folder() if trace else None)
        if out and not overwrite:
            session.refuse_to_overwrite(out)
        results = session.execute(config, out, progress, "run", team=team)
    advice = advise(results)
    if out:
        forms.write_beside(out, advice, results, trace=trace)
        notify(f"Saved in {out}")
    if as_json:
        click.echo(forms.run_json(advice))
    elif advice.best:
        notify("")
        show(details.single(advice))
    if not advice.best:
        raise UserCodeError(
            f"{advice.problems[0].cause}. {advice.problems[0].remedy}", advice.problems[0].traceback
        )
