"""The end of `loadbench profile`: store what was measured, and work out the answer."""

from dataclasses import replace

from loadbench.advise.what_if import cases
from loadbench.commands.finished import Finished, conclude
from loadbench.commands.output import Output
from loadbench.profile.measured import Measured
from loadbench.profile.stored import script_results
from loadbench.report import loop_cause, sizing, summary
from loadbench.report import watch as wording
from loadbench.report.blocks import Block
from loadbench.report.obstacles import why_untried
from loadbench.schema import results as stored
from loadbench.train import rates


def check_what_if(what_if: str) -> None:
    """Raise a `UsageError` unless this is a known GPU or a rate."""
    if not rates.given_demand(what_if):
        rates.require_gpu(what_if)


def as_results(measured: Measured) -> stored.Results:
    """Describe the measurements in the form that is stored."""
    failed = [replace(each, cause=why_untried(each)) for each in measured.failed]
    return script_results(
        replace(measured, failed=tuple(failed)),
        model_label=wording.MODEL_LABEL,
        label=wording.loader_label,
        findings=loop_cause.mistakes(measured.costs),
    )


def answer(results: stored.Results, output: Output, what_if: str | None) -> Finished:
    """Save the results and the reports in the folder, which the caller has claimed."""
    if output.folder:
        stored.save(results, output.folder)
    finished = conclude(results, output)
    if what_if is None:
        return finished
    sized = finished.advice.model_copy(update={"what_if": cases(results, what_if, None, 1)})
    return replace(finished, advice=sized)


def screen(finished: Finished) -> list[Block]:
    """Return what the command prints: the answer to `--what-if`, if asked, and the one screen."""
    return [*sizing.what_if(finished.advice), *summary.summary(finished.advice)]
