"""`loadbench sweep`."""

import shlex
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from loadbench.cli.console import notify, show
from loadbench.cli.settings import gather, settings_flags
from loadbench.errors import LoadbenchError, UsageError


@click.command()
@settings_flags(sweep=True)
@click.option(
    "--current",
    metavar="KEY=VALUE,...",
    help="Your settings today, where they differ from stock, such as workers=8,amp=fp16.",
)
@click.option("--resume", is_flag=True, help="Go on with the sweep in DIR, or with the latest one.")
def sweep(out: Path | None, overwrite: bool, trace: bool, resume: bool, **flags: Any) -> None:
    """Find where training stops being input-bound.

    DATA is an image folder, shards, or both; without it, a generated sample set. The flags from
    --backend to --data-format, and --set, are axes: each takes a list. By default every backend
    that can run is tried, with 0 workers up to one for each core, and two for each.

    \b
    Examples:
      loadbench sweep imagenet/
      loadbench sweep imagenet/ --backend tfds --workers 2,4,8 --amp off,fp16
      loadbench sweep imagenet/ --emulate a100 --budget 5m
    """
    config = gather(**flags)
    from loadbench.advise.advice import advise
    from loadbench.cli.progress import RunProgress
    from loadbench.report import forms, summary
    from loadbench.schema import results as stored
    from loadbench.search import session

    earlier = None
    if resume and overwrite:
        raise UsageError("--resume keeps the earlier results, and --overwrite does not. Use one.")
    if resume and not (out and config and not (out / stored.RESULTS_FILE).exists()):
        out = stored.locate(out or session.RESULTS_HOME).parent
        earlier = stored.load(out)
        settled = earlier.finished and config.get("budget") in (None, earlier.config.get("budget"))
        config = session.resumed_config(earlier, config)
    out = out or session.new_folder()
    if not earlier and not overwrite:
        session.refuse_to_overwrite(out)
    folder = shlex.quote(str(out))
    try:
        with closing(RunProgress()) as progress:
            results = (
                earlier
                if earlier and settled
                else session.execute(config, out, progress, sweep=True, earlier=earlier)
            )
    except KeyboardInterrupt:
        if (out / stored.RESULTS_FILE).exists():
            notify(
                f"\nFinished trials are saved. To go on: loadbench sweep --resume --out {folder}"
            )
        raise
    advice = advise(results)
    forms.write_beside(out, advice, results, trace=trace)
    if not advice.best:
        first = advice.problems[0]
        raise LoadbenchError(
            f"no setting could be measured. {first.what}: {first.cause}. {first.remedy}"
        )
    notify("")
    show(summary.summary(advice), compact=True)
    attention = summary.attention(advice)
    notify(
        f"More{f', with {attention}' if attention else ''}: {out / 'report.html'}, "
        f"or loadbench report {folder}"
    )
