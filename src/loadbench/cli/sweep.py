"""`loadbench sweep`."""

import shlex
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from loadbench.cli.console import notify, show
from loadbench.cli.ranks import leading
from loadbench.cli.settings import gather, settings_flags
from loadbench.settings.config import Config
from loadbench.util.errors import UsageError, UserCodeError
from loadbench.util.redact import redacted_config

if TYPE_CHECKING:
    from loadbench.measure.team import Team
    from loadbench.schema.results import Results


@click.command()
@settings_flags("sweep")
@click.option(
    "--current",
    metavar="KEY=VALUE,...",
    help="Your settings today, where they differ from stock, such as workers=8,amp=fp16.",
)
@click.option("--resume", is_flag=True, help="Go on with the sweep in DIR, or with the latest one.")
def sweep(
    out: Path | None, overwrite: bool, trace: bool, nproc: int | None, resume: bool, **flags: Any
) -> None:
    """Find where training stops being input-bound.

    DATA is an image folder, shards, both, or the URL of shards; without it, a generated sample set.
    The flags from --backend to --data-format, and --set, are axes: each takes a list. By default
    every backend that can run is tried, with 0 workers up to one for each core, and two for each.

    \b
    Examples:
      loadbench sweep imagenet/
      loadbench sweep imagenet/ --backend tfds --workers 2,4,8 --amp off,fp16
      loadbench sweep imagenet/ --emulate a100 --budget 5m
      loadbench sweep s3://bucket/imagenet-shards/
      loadbench sweep --factory train.py:make_loader --model timm:convnext_tiny --device cuda
    """
    config = gather("sweep", **flags)
    if resume and overwrite:
        raise UsageError("--resume keeps the earlier results, and --overwrite does not. Use one.")
    with leading(config, nproc) as team:
        out, results = _swept(config, out, overwrite, resume, team)
    from loadbench.report import forms, summary
    from loadbench.report.document import advise

    advice = advise(results)
    forms.write_beside(out, advice, results, trace=trace)
    if not advice.best:
        first = advice.problems[0]
        raise UserCodeError(
            f"no setting could be measured. {first.what}: {first.cause}. {first.remedy}",
            first.traceback,
        )
    notify("")
    show(summary.summary(advice), compact=True)
    attention = summary.attention(advice)
    notify(
        f"More{f', with {attention}' if attention else ''}: {out / 'report.html'}, "
        f"or loadbench report {shlex.quote(str(out))}"
    )


def _swept(
    config: Config, out: Path | None, overwrite: bool, resume: bool, team: "Team | None"
) -> tuple[Path, "Results"]:
    from loadbench.cli.progress import RunProgress
    from loadbench.commands import session
    from loadbench.schema import results as stored

    earlier = None
    # A job that is restarted with its whole command may have had nothing to save yet.
    if resume and not (out and config and not (out / stored.RESULTS_FILE).exists()):
        out = stored.locate(out or session.RESULTS_HOME).parent
        earlier = stored.load(out)
        config = session.resumed_config(earlier, config)
        if earlier.finished and redacted_config(config) == earlier.config:
            return out, earlier
    out = out or session.new_folder()
    if not earlier and not overwrite:
        session.refuse_to_overwrite(out)
    try:
        with closing(RunProgress()) as progress:
            return out, session.execute(config, out, progress, "sweep", team=team, earlier=earlier)
    except KeyboardInterrupt:
        if (out / stored.RESULTS_FILE).exists():
            data = " DATA" * (redacted_config(config) != config)  # Credentials are not stored.
            notify(
                "\nFinished trials are saved. To go on: "
                f"loadbench sweep{data} --resume --out {shlex.quote(str(out))}"
            )
        raise
