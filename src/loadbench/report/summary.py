"""The answer: the verdict, the knees, the best setting and what to change."""

from collections.abc import Iterator, Sequence

from loadbench.analysis.loaders import Ceiling, Loader
from loadbench.analysis.point import Point
from loadbench.analysis.remote import NOTABLE_GAIN
from loadbench.analysis.stats import Estimate
from loadbench.report import phrases, remote
from loadbench.report.blocks import Block, Code, Item, Items, Paragraph, Table
from loadbench.report.document import Advice
from loadbench.report.recommendations import Recommendation
from loadbench.settings.writing import command_line
from loadbench.util.formatting import count, duration

# More compute settings than this do not fit side by side in 80 columns.
KNEE_COLUMNS = 3


def summary(advice: Advice) -> list[Block]:
    """Return the one screen that a sweep ends with."""
    blocks = [*opening(advice), *knees(advice, leaders(advice)), *best(advice)]
    if advice.recommendations:
        steps = [Item(step_title(step)) for step in advice.recommendations]
        blocks.append(Items(steps, numbered=True))
    elif advice.baseline and advice.best:
        blocks.append(change_nothing(advice))
    return [*blocks, *remote.answer(advice), *run_command(advice)]


def opening(advice: Advice) -> Iterator[Block]:
    """Say what the reader must know about the run, and then give its verdict."""
    if banner := phrases.banner(advice):
        yield Paragraph(banner, "notice")
    if advice.world_size > 1:
        yield Paragraph(
            f"{advice.world_size} ranks. Rates are for each rank, unless they say otherwise.",
            "aside",
        )
    if advice.data.sources and not advice.data.paths and advice.command != "scale":
        yield Paragraph("Data: the generated sample set. Give DATA to measure your own.", "aside")
    yield Paragraph(_verdict_text(advice), "lead")


def _verdict_text(advice: Advice) -> str:
    baseline = advice.baseline
    if not advice.best:
        return "No setting was measured."
    if not baseline:
        return f"{phrases.setting(advice.best, advice)}: {phrases.outcome(advice.best)}."

    subject = "Stock"
    if "current" in advice.config:
        subject = "Your setting"
    if baseline.verdict:
        text = f"{subject} is {phrases.outcome(baseline)}."
    else:  # There is no model, and so no verdict.
        text = f"{subject} supplies {phrases.outcome(baseline)}."
    if not advice.data.samples:
        return text

    epoch = f"An epoch takes {duration(baseline.epoch_s)}"
    if advice.recommendations and all(step.gain for step in advice.recommendations):
        epoch += f", and {duration(advice.best.epoch_s)} after the changes"
    return f"{text} {epoch} (predicted)."


def knees(advice: Advice, loaders: Sequence[Loader]) -> Iterator[Block]:
    """Tabulate the workers that each loader needs for each compute setting."""
    loaders = [loader for loader in loaders if loader.knees]
    if not loaders:
        return
    ceilings = [
        ceiling for ceiling in advice.ceilings if ceiling.images_per_s or advice.job.loader_only
    ]
    for start in range(0, len(ceilings), KNEE_COLUMNS):
        yield _knee_table(advice, loaders, ceilings[start : start + KNEE_COLUMNS])
    yield _knee_legend(advice, loaders)


def _knee_table(advice: Advice, loaders: Sequence[Loader], ceilings: Sequence[Ceiling]) -> Table:
    headings = [phrases.compute_heading(ceiling.compute, advice) or "knee" for ceiling in ceilings]
    rows = []
    if not advice.job.loader_only:
        rates = [ceiling.images_per_s for ceiling in ceilings if ceiling.images_per_s]
        rows.append(["ceiling, images/s", "", *map(phrases.rounded, rates)])
    for loader in loaders:
        name = loader.label
        if loader.caveat:
            name += " †"
        supply = phrases.NO_FIGURE
        if loader.top:
            supply = phrases.rate(loader.top.images_per_s)
        knee_by_compute = {row.compute: phrases.knee(row) for row in loader.knees}
        cells = [knee_by_compute.get(ceiling.compute, phrases.NO_FIGURE) for ceiling in ceilings]
        rows.append([name, supply, *cells])
    return Table(["Workers at the knee", "supply", *headings], rows)


def _knee_legend(advice: Advice, loaders: Sequence[Loader]) -> Paragraph:
    """Explain only the words and marks that the table uses."""
    rows = [row for loader in loaders for row in loader.knees]
    without_knee = [row for row in rows if row.low is None]
    sentences = []
    if advice.emulated:
        sentences.append("Supply measured, ceilings emulated.")
    else:
        sentences.append("Rates are measured.")
    if any(row.fed_at is None for row in without_knee):
        sentences.append("input-bound: input-bound at every setting.")
    if any(row.fed_at is not None for row in without_knee):
        sentences.append(
            "fed at N: N workers end the waiting, but contention or the network slows the model."
        )
    if any(row.verdict == "borderline" for row in rows):
        sentences.append("borderline N+: N or more workers may be enough.")
    if any(row.basis == "predicted" for row in rows):
        sentences.append("* Predicted from supply.")
    caveats = dict.fromkeys(loader.caveat for loader in loaders if loader.caveat)
    sentences += [f"† {caveat}." for caveat in caveats]
    return Paragraph(" ".join(sentences), "aside")


def best(advice: Advice) -> Iterator[Block]:
    """Name the best setting, and say what it gains."""
    point = advice.best
    if not point or not advice.baseline:
        return
    title = "Best"
    # The baseline runs whatever the axes, but only a setting on them can be picked.
    if advice.baseline.images_per_s > NOTABLE_GAIN * point.images_per_s:
        title = "Best of the settings asked for"
    text = f"{title}: {phrases.setting(point, advice)}"
    if point.caveat:
        text += f", with {point.caveat}"

    if point.setting == advice.baseline.setting:
        text += "."
    else:
        text += f": {phrases.outcome(point)}."
        if gains := _gains(point, advice):
            text += f" That is {' and '.join(gains)}."
    yield Paragraph(text)

    if leader := advice.leader:
        yield Paragraph(
            f"{phrases.setting(leader, advice)} ran faster, at {phrases.rate(leader.rate)}, "
            "but not beyond the noise. A longer --budget would settle it.",
            "aside",
        )


def _gains(point: Point, advice: Advice) -> list[str]:
    """Compare the best setting with stock, and with the best-tuned ImageFolder."""
    gains = []
    if advice.gain_over_stock:
        gains.append(_gain_over(_stock_name(advice), advice.gain_over_stock))
    tuned = advice.tuned_imagefolder
    if advice.gain_over_imagefolder and tuned and tuned.setting != point.setting:
        gains.append(_gain_over("the best-tuned ImageFolder", advice.gain_over_imagefolder))
    return gains


def _gain_over(name: str, ratio: Estimate) -> str:
    if not ratio.is_gain and ratio.high >= 1:
        return f"a tie with {name}"
    return f"{phrases.gain(ratio)} {name} ({ratio.basis})"


def _stock_name(advice: Advice) -> str:
    """Name stock, with its compute setting if it was compared at another than its usual one."""
    emulation = advice.job.emulation
    if advice.stock and emulation:
        compute = advice.stock.setting.compute
        if compute != emulation.rates[0].compute:
            return f"stock at {compute.label()}"
    return "stock"


def step_title(step: Recommendation) -> str:
    """Name a recommendation with its gain, or with the reason why it has none."""
    if step.gain:
        return f"{step.title}: {phrases.gain(step.gain)}, {step.gain.basis}"
    if step.before:
        reason = "the two published rates have different sources"
    else:
        reason = "the baseline did not run"
    return f"{step.title}: no gain is quoted, as {reason}"


def change_nothing(advice: Advice) -> Paragraph:
    """Say why there is no recommendation."""
    if not advice.complete:
        return Paragraph("No change is recommended yet: the sweep did not get to try everything.")
    reason = "no setting that was tried is surely faster"
    if advice.verdict == "compute-bound":
        reason = "the loader keeps up, and no compute setting that was tried is surely faster"
    return Paragraph(f"Change nothing: {reason}.")


def should_adopt_best(advice: Advice) -> bool:
    """Tell whether the best setting is one that the user should move to."""
    if advice.command != "sweep":
        return False
    return bool(advice.recommendations) or advice.baseline is None


def run_command(advice: Advice) -> Iterator[Block]:
    """Give the command that measures the best setting again, if the user should move to it."""
    if advice.best and should_adopt_best(advice):
        yield Code(command_line("run", advice.best.config))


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


def leaders(advice: Advice) -> list[Loader]:
    """Choose the loaders for a short table: the baseline, and one for each backend.

    That one is the backend's highest supply, unless the best setting uses another of its loaders.
    """
    slowest_first = sorted(advice.loaders, key=_highest_supply)
    label_by_backend = {loader.backend: loader.label for loader in slowest_first}
    if advice.best:
        label_by_backend[advice.best.backend] = advice.best.label
    labels = set(label_by_backend.values())
    if advice.baseline:
        labels.add(advice.baseline.label)
    return [loader for loader in advice.loaders if loader.label in labels]


def _highest_supply(loader: Loader) -> float:
    if not loader.top:
        return 0
    return loader.top.images_per_s.value
