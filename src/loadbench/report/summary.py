"""The answer: the verdict, the knees, the best setting and what to change."""

from collections.abc import Iterator, Sequence

from loadbench.analysis.remote import NOTABLE_GAIN
from loadbench.analysis.stats import Estimate
from loadbench.report import phrases, remote
from loadbench.report.blocks import Block, Code, Item, Items, Paragraph, Table
from loadbench.report.document import Advice, Loader
from loadbench.report.recommend import Recommendation
from loadbench.settings.file import command_line
from loadbench.util.formatting import count, duration

# More compute settings than this do not fit side by side in 80 columns.
KNEE_COLUMNS = 3


def summary(advice: Advice) -> list[Block]:
    """What a sweep ends with. It fits one screen."""
    blocks = [*opening(advice), *knees(advice, leaders(advice)), *best(advice)]
    if advice.recommendations:
        blocks.append(Items([Item(step_title(r)) for r in advice.recommendations], numbered=True))
    elif advice.baseline and advice.best:
        blocks.append(change_nothing(advice))
    return [*blocks, *remote.answer(advice), *paste(advice)]


def opening(advice: Advice) -> Iterator[Block]:
    if banner := phrases.banner(advice):
        yield Paragraph(banner, "notice")
    if advice.world_size > 1:
        yield Paragraph(
            f"{advice.world_size} ranks. Rates are for each rank, unless they say otherwise.",
            "aside",
        )
    if advice.data.sources and not advice.data.paths and advice.command != "scale":
        yield Paragraph("Data: the generated sample set. Give DATA to measure your own.", "aside")
    start, end = advice.baseline, advice.best
    if not end:
        yield Paragraph("No setting was measured.", "lead")
    elif not start:
        name = phrases.setting(end, advice)
        yield Paragraph(f"{name}: {phrases.outcome(end)}.", "lead")
    else:
        name = "Your setting" if "current" in advice.config else "Stock"
        verb = "is" if start.verdict else "supplies"
        epoch = f"An epoch takes {duration(start.epoch_s)}"
        if advice.recommendations and all(step.gain for step in advice.recommendations):
            epoch += f", and {duration(end.epoch_s)} after the changes"
        epoch = f" {epoch} (predicted)." if advice.data.samples else ""
        yield Paragraph(f"{name} {verb} {phrases.outcome(start)}.{epoch}", "lead")


def knees(advice: Advice, loaders: Sequence[Loader]) -> Iterator[Block]:
    loaders = [loader for loader in loaders if loader.knees]
    ceilings = [c for c in advice.ceilings if c.images_per_s or advice.job.loader_only]
    if not loaders:
        return
    for start in range(0, len(ceilings), KNEE_COLUMNS):
        part = ceilings[start : start + KNEE_COLUMNS]
        names = [
            phrases.compute_label(c.compute, advice).replace("channels_last", "NHWC") for c in part
        ]
        rows = []
        if not advice.job.loader_only:
            rows.append(
                [
                    "ceiling, images/s",
                    "",
                    *(phrases.rounded(c.images_per_s) for c in part if c.images_per_s),
                ]
            )
        for loader in loaders:
            by_compute = {row.compute: phrases.knee(row) for row in loader.knees}
            supply = phrases.rate(loader.top.images_per_s) if loader.top else "–"
            name = loader.label + (" †" if loader.caveat else "")
            rows.append([name, supply, *(by_compute.get(c.compute, "–") for c in part)])
        yield Table(["Workers at the knee", "supply", *(name or "knee" for name in names)], rows)
    every = [row for loader in loaders for row in loader.knees]
    legend = [
        "Supply measured, ceilings emulated." if advice.emulated else "Rates are measured.",
        "input-bound: input-bound at every setting."
        * any(row.low is None is row.fed_at for row in every),
        "fed at N: N workers end the waiting, but contention or the network slows the model."
        * any(row.low is None and row.fed_at is not None for row in every),
        "borderline N+: N or more workers may be enough."
        * any(row.verdict == "borderline" for row in every),
        "* Predicted from supply." * any(row.basis == "predicted" for row in every),
        *(f"† {caveat}." for caveat in dict.fromkeys(each.caveat for each in loaders) if caveat),
    ]
    yield Paragraph(" ".join(filter(None, legend)), "aside")


def best(advice: Advice) -> Iterator[Block]:
    point = advice.best
    if not point or not advice.baseline:
        return
    caveat = f", with {point.caveat}" if point.caveat else ""
    # The baseline runs whatever the axes, but only a setting on them can be picked.
    asked = " of the settings asked for" * (
        advice.baseline.images_per_s > NOTABLE_GAIN * point.images_per_s
    )
    text = f"Best{asked}: {phrases.setting(point, advice)}{caveat}"
    if point.setting == advice.baseline.setting:
        yield Paragraph(f"{text}.")
    else:
        versus = [
            _versus(advice.gain_over_stock, "stock" + _at(advice)),
            _versus(advice.gain_over_imagefolder, "the best-tuned ImageFolder")
            if advice.tuned_imagefolder and advice.tuned_imagefolder.setting != point.setting
            else "",
        ]
        gains = f" That is {' and '.join(filter(None, versus))}." if any(versus) else ""
        yield Paragraph(f"{text}: {phrases.outcome(point)}.{gains}")
    if leader := advice.leader:
        yield Paragraph(
            f"{phrases.setting(leader, advice)} ran faster, at {phrases.rate(leader.rate)}, "
            "but not "
            "beyond the noise. A longer --budget would settle it.",
            "aside",
        )


def step_title(step: Recommendation) -> str:
    if step.gain:
        return f"{step.title}: {phrases.gain(step.gain)}, {step.gain.basis}"
    why = (
        "the two published rates have different sources"
        if step.before
        else "the baseline did not run"
    )
    return f"{step.title}: no gain is quoted, as {why}"


def change_nothing(advice: Advice) -> Paragraph:
    if not advice.complete:
        return Paragraph("No change is recommended yet: the sweep did not get to try everything.")
    reason = "no setting that was tried is surely faster"
    if advice.verdict == "compute-bound":
        reason = "the loader keeps up, and no compute setting that was tried is surely faster"
    return Paragraph(f"Change nothing: {reason}.")


def has_news(advice: Advice) -> bool:
    """Whether the best setting is one that the user should move to."""
    return advice.command == "sweep" and bool(advice.recommendations or not advice.baseline)


def paste(advice: Advice) -> Iterator[Block]:
    if advice.best and has_news(advice):
        yield Code(command_line("run", advice.best.config))


def attention(advice: Advice) -> str:
    """How much the full report has to say that the summary has not."""
    failed = sum(problem.trials for problem in advice.problems)
    parts = [
        count(n, noun)
        for n, noun in (
            (failed, "failed trial"),
            (len(advice.warnings) + sum(bool(each.fix) for each in advice.findings), "warning"),
        )
        if n
    ]
    return " and ".join(parts)


def leaders(advice: Advice) -> list[Loader]:
    """The baseline, the best, and each backend's highest supply."""
    ranked = sorted(advice.loaders, key=lambda each: each.top.images_per_s.value if each.top else 0)
    shown = {each.backend: each.label for each in ranked}
    if advice.best:
        shown[advice.best.backend] = advice.best.label
    labels = {*shown.values(), advice.baseline and advice.baseline.label}
    return [loader for loader in advice.loaders if loader.label in labels]


def _at(advice: Advice) -> str:
    stock = advice.stock
    moved = (
        stock
        and advice.job.emulation
        and stock.setting.compute != advice.job.emulation.rates[0].compute
    )
    return f" at {stock.setting.compute.label()}" if stock and moved else ""


def _versus(ratio: Estimate | None, name: str) -> str:
    if not ratio:
        return ""
    tie = not ratio.is_gain and ratio.high >= 1
    return f"a tie with {name}" if tie else f"{phrases.gain(ratio)} {name} ({ratio.basis})"
