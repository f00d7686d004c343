"""The answer that a command ends with: what limits the job, why, and what to do."""

from collections.abc import Iterator

from loadbench.report import actions, cluster, feeding, launches, loop, phrases, remote, verdict
from loadbench.report.blocks import Block
from loadbench.report.document import Advice
from loadbench.report.phrases import Standing
from loadbench.report.screen import Screen
from loadbench.util.formatting import count, figure


def summary(advice: Advice) -> list[Block]:
    """Return the one screen that answers a run of any command."""
    if advice.loop:
        return loop.screen(advice, advice.loop)
    if advice.command == "sweep":
        return _sweep_screen(advice).blocks()
    return Screen(
        notices=list(_notices(advice)),
        verdict=verdict.verdict(advice),
        why=verdict.why(advice),
        steps=cluster.steps(advice),
        remarks=[
            *cluster.remarks(advice),
            *remote.suggestions(advice),
            *launches.suggestions(advice),
            *_next_command(advice),
            *_passing_load(advice),
        ],
        footnotes=feeding.footnotes(advice),
    ).blocks()


def attention(advice: Advice) -> str:
    """Count the failures and warnings that the full report has and the summary leaves out."""
    failed_trials = sum(problem.trials for problem in advice.problems)
    findings_to_fix = [finding for finding in advice.findings if finding.fix]
    warnings = len(advice.warnings) + len(findings_to_fix)
    parts = []
    if failed_trials:
        parts.append(count(failed_trials, "failed trial"))
    if warnings:
        parts.append(count(warnings, "warning"))
    return " and ".join(parts)


def _sweep_screen(advice: Advice) -> Screen:
    return Screen(
        notices=list(_notices(advice)),
        verdict=verdict.verdict(advice),
        why=verdict.why(advice),
        steps=actions.steps(advice),
        remarks=[*actions.remarks(advice), *launches.suggestions(advice), *_passing_load(advice)],
        asides=list(actions.asides(advice)),
        table=feeding.short_table(advice),
        footnotes=feeding.footnotes(advice),
    )


def _notices(advice: Advice) -> Iterator[str]:
    yield from _lasting_load(advice)
    if emulation := advice.job.emulation:
        yield phrases.banner(emulation.name, emulation.by_default)
    is_cut_short = advice.other_programs and advice.other_programs.course == "cut-short"
    if not advice.complete and advice.command == "sweep" and not is_cut_short:
        yield "The sweep has not tried everything, so this answer is provisional."
    if advice.world_size > 1:
        yield f"{advice.world_size} ranks ran. Speeds, workers and cores are for each rank."
    yield from _generated_pictures(advice)


def cautions(advice: Advice) -> list[str]:
    """Say why the loaders' measured costs may not be those of the user's job."""
    return [*_lasting_load(advice), *_generated_pictures(advice)]


def _generated_pictures(advice: Advice) -> Iterator[str]:
    if advice.data.sources and not advice.data.paths and advice.command != "scale":
        yield "These are generated pictures. Give the path of your data to measure that."


def _lasting_load(advice: Advice) -> Iterator[str]:
    """Warn of other programs that were still running when the run ended."""
    others = advice.other_programs
    if not others:
        return
    again = "measure again"
    if advice.command == "sweep":
        again = "add --resume"
    if others.course == "stayed":
        yield (
            f"Other programs kept {figure(others.cores, 2)} cores busy and never stopped, so these "
            f"figures may be too low and the advice wrong. When they have stopped, {again}."
        )
    elif others.course == "cut-short":
        yield (
            "Other programs started and never stopped, so this answer rests on the trials before "
            f"that. When they have stopped, {again}."
        )


def _passing_load(advice: Advice) -> Iterator[str]:
    others = advice.other_programs
    if others and others.course == "left":
        trials = count(others.spoilt_trials, "trial")
        yield f"Other programs were running, so {trials} had to be measured again."


def _next_command(advice: Advice) -> Iterator[str]:
    """Point from a measurement of one setting to the command that finds a better one."""
    point = advice.baseline or advice.best
    if not point:
        return
    match phrases.standing(point):
        case Standing.STARVED if advice.command == "watch":
            yield "Run `loadbench sweep --factory` on your loader to find a setting that keeps up."
        case Standing.STARVED | Standing.WAITS_FOR_COPY:
            yield "Run `loadbench sweep` to find a setting that keeps up."
        case Standing.WAITS_FOR_NETWORK if not advice.scaling:
            yield "Run `loadbench scale` to measure the remedies."
        case Standing.UNCLEAR if advice.command != "watch":
            yield "Measure again on a quieter machine, or with more --repeats."
