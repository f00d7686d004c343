"""`loadbench report`."""

from pathlib import Path

import click

from loadbench.cli.console import show
from loadbench.cli.types import number
from loadbench.util.errors import UsageError

_FORMS = ("text", "md", "html", "json", "csv", "trace")


@click.command()
@click.argument(
    "folder", type=click.Path(path_type=Path), default="loadbench-results", metavar="[DIR]"
)
@click.option(
    "--format",
    "form",
    type=click.Choice(_FORMS, case_sensitive=False),
    help="The report's form.  [default: by the name of --output, or text]",
)
@click.option(
    "--output", "-o", type=click.Path(path_type=Path, dir_okay=False), help="Write to this file."
)
@click.option(
    "--what-if", metavar="GPU|RATE", help="Predict the cores and storage that would feed this GPU."
)
@click.option("--gpus", **number(), help="With --what-if: how many.  [default: 1]")
@click.option("--model", metavar="NAME", help="With --what-if: the model.  [default: the run's]")
def report(
    folder: Path,
    form: str | None,
    output: Path | None,
    what_if: str | None,
    gpus: int | None,
    model: str | None,
) -> None:
    """Give recommendations from saved results.

    DIR is a sweep's folder, or a folder of them, of which the latest is read.

    \b
    Examples:
      loadbench report
      loadbench report results/ --output report.html
      loadbench report results/ --what-if h100 --gpus 8
    """
    if (gpus or model) and not what_if:
        raise UsageError("--gpus and --model go with --what-if. Add one, such as --what-if a100.")
    from loadbench.analysis.demand import cases
    from loadbench.report import details, forms
    from loadbench.report.document import advise
    from loadbench.schema import results as stored
    from loadbench.util.files import write_text

    results = stored.load(folder)
    advice = advise(results)
    if what_if:
        advice = advice.model_copy(update={"what_if": cases(results, what_if, model, gpus or 1)})
    suffix = output.suffix.lstrip(".").lower() if output else ""
    form = form or (suffix if suffix in _FORMS else "text")
    if output and output.exists() and output.samefile(stored.locate(folder)):
        raise UsageError(f"--output {output} is the results file itself. Choose another name.")
    if output:
        write_text(output, forms.render(form, advice, results))
    elif form == "text":
        show(details.full(advice))
    else:
        click.echo(forms.render(form, advice, results).encode(), nl=False)
