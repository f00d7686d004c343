"""The whole report: the answer, then its evidence, then what to doubt."""

from collections.abc import Iterator

from loadbench.analysis.point import Point
from loadbench.report import cluster, phrases, remote, summary
from loadbench.report.blocks import Block, Chart, Code, Fold, Heading, Item, Items, Paragraph, Table
from loadbench.report.context import context
from loadbench.report.document import Advice
from loadbench.report.recommendations import Recommendation
from loadbench.report.timing import time_spent
from loadbench.settings.writing import command_line
from loadbench.util.formatting import count, figure

# An exhaustive run measures many settings; the JSON and CSV forms have them all.
SHOWN_SETTINGS = 12
# The table of cores has narrow cells, so twice as many columns fit as in a table of knees.
CORE_COLUMNS = 2 * summary.KNEE_COLUMNS


def full(advice: Advice) -> list[Block]:
    """Return the whole report, without the sections that have nothing to say."""
    sections = (
        ("Recommendations", recommendations),
        ("The best setting, to paste", to_paste),
        ("Scaling", cluster.scaling),
        ("Where training stops being input-bound", knees),
        ("Settings that ran end to end", measured),
        ("Where the time goes", time_spent),
        ("Failures and warnings", doubts),
        ("This run", context),
    )
    blocks = list(summary.opening(advice))
    for title, section in sections:
        content = list(section(advice))
        if content:
            blocks += [Heading(title), *content]
    return blocks


def single(advice: Advice) -> list[Block]:
    """Return what `run` prints."""
    sections = (summary.opening, remote.answer, time_spent, doubts)
    return [block for section in sections for block in section(advice)]


def scaled(advice: Advice) -> list[Block]:
    """Return what `scale` prints."""
    sections = (summary.opening, cluster.remedies, cluster.scaling, cluster.rank_waits, doubts)
    return [block for section in sections for block in section(advice)]


def recommendations(advice: Advice) -> Iterator[Block]:
    """Say what to change, with the gain and the cost of each step."""
    yield from cluster.remedies(advice)
    if advice.verdict == "communication-bound" and not advice.scaling:
        yield Paragraph("The network is the limit. `loadbench scale` measures the remedies.")
    yield from summary.best(advice)
    if advice.recommendations:
        yield Items([_recommendation(step) for step in advice.recommendations], numbered=True)
        if len(advice.recommendations) > 1:
            yield Paragraph("Each gain is over the step before it, so they multiply.", "aside")
    elif advice.baseline and advice.best:
        yield summary.change_nothing(advice)
    yield from remote.answer(advice)
    yield from remote.readers(advice)


def to_paste(advice: Advice) -> Iterator[Block]:
    """Give the best setting in each form that the user can paste."""
    forms = advice.snippets
    if not forms or not advice.best or not summary.should_adopt_best(advice):
        yield from summary.run_command(advice)
        return
    if forms.prepare:
        yield Fold("First, write the shards", [Code(forms.prepare)], open=True)
    yield Fold("With loadbench's loader", [Code(forms.create_loader, "python")])
    if forms.pytorch:
        yield Fold("In plain PyTorch", [Code(forms.pytorch, "python")])
    if forms.timm:
        yield Fold("As flags for timm", [Code(forms.timm)])
    yield Fold("As a config file", [Code(forms.config, "toml")])
    yield Fold("To measure it again", [Code(command_line("run", advice.best.config))])


def _recommendation(step: Recommendation) -> Item:
    body: list[Paragraph | Code] = []
    if step.gain and step.before and step.after:
        old_rate = f"{phrases.rate(step.before)} ({step.before.basis})"
        new_rate = f"{phrases.rate(step.after)} ({step.after.basis})"
        body.append(Paragraph(f"From {old_rate} to {new_rate} images/s."))
    costs = " ".join(step.costs) or "none found."
    body.append(Paragraph(f"Cost: {costs}", "aside"))
    if step.command:
        body.append(Code(step.command))
    if step.code:
        body.append(Code(step.code, "python"))
    return Item(summary.step_title(step), body)


def knees(advice: Advice) -> Iterator[Block]:
    """Show the workers that each loader needs, as charts and as tables."""
    if advice.command != "sweep":
        return
    yield Chart(
        "workers",
        "Measured supply against workers, with 95% intervals. "
        "Throughput is the lower of a supply and a dashed ceiling; rings mark the knees.",
    )
    yield Chart(
        "map",
        "Each loader against each compute setting: the workers at the knee, or input-bound, "
        "and the cores that would feed it (predicted). * Predicted from supply.",
    )
    yield Fold("The same, as tables", list(_knee_tables(advice)), repeats_a_chart=True)


def _knee_tables(advice: Advice) -> Iterator[Block]:
    yield from summary.knees(advice, advice.loaders)
    yield from _rate_sources(advice)
    yield from _cores_table(advice)


def _rate_sources(advice: Advice) -> Iterator[Block]:
    sources = []
    for ceiling in advice.ceilings:
        if ceiling.source:
            name = phrases.compute_label(ceiling.compute, advice) or "the rate"
            sources.append(f"{name}: {ceiling.source}")
    if sources:
        yield Paragraph(f"Sources of the emulated rates. {'; '.join(sources)}.", "aside")


def _cores_table(advice: Advice) -> Iterator[Block]:
    computes = [ceiling.compute for ceiling in advice.ceilings if ceiling.images_per_s]
    computes = computes[:CORE_COLUMNS]
    rows = []
    for loader in advice.loaders:
        cores_by_compute = {
            row.compute: figure(row.cores_needed, 2) for row in loader.knees if row.cores_needed
        }
        if cores_by_compute:
            cells = [cores_by_compute.get(compute, phrases.NO_FIGURE) for compute in computes]
            rows.append([loader.label, *cells])
    if rows:
        headings = [phrases.compute_heading(compute, advice) or "cores" for compute in computes]
        yield Table(["Cores to feed it (predicted)", *headings], rows)


def measured(advice: Advice) -> Iterator[Block]:
    """Tabulate the fastest of the settings that ran end to end."""
    points = advice.measured[:SHOWN_SETTINGS]
    if advice.command != "sweep" or not points:
        return
    columns = {"Setting": [phrases.setting(point, advice) for point in points]}
    if any(point.verdict for point in points):
        columns["verdict"] = [point.verdict or "" for point in points]
    text_columns = len(columns)
    columns[points[0].basis] = [phrases.rate(point.rate) for point in points]
    if any(point.predicted_images_per_s for point in points):
        columns["predicted"] = [_predicted_rate(point) for point in points]
    columns["trials"] = [str(point.trials) for point in points]
    rows = [list(cells) for cells in zip(*columns.values(), strict=True)]
    yield Table(list(columns), rows, text_columns=text_columns)

    caption = "Images per second, with 95% intervals."
    left_out = len(advice.measured) - len(points)
    if left_out:
        caption += f" The {left_out} slower ones are left out."
    yield Paragraph(caption, "aside")


def _predicted_rate(point: Point) -> str:
    if not point.predicted_images_per_s:
        return ""
    return figure(point.predicted_images_per_s, 2)


def doubts(advice: Advice) -> Iterator[Block]:
    """List the failed trials, the warnings, and the findings that need a fix."""
    lines = []
    for problem in advice.problems:
        trials = count(problem.trials, "trial")
        lines.append(
            f"{problem.what}, {trials} ({problem.status}): {problem.cause}. {problem.remedy}"
        )
    lines += advice.warnings
    for finding in advice.findings:
        if finding.fix:
            lines.append(f"{finding.topic}: {finding.text}. {finding.fix}")
    if advice.command != "sweep":
        lines += advice.notes
    if lines:
        yield Items([Item(line) for line in lines])
    for problem in advice.problems:
        if problem.traceback:
            yield Code(problem.traceback.rstrip(), "python")
