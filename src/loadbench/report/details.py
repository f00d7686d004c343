"""The whole report: the answer, then its evidence, then what to doubt."""

from collections.abc import Callable, Iterator

from loadbench.analysis.point import Point
from loadbench.report import cluster, phrases, remote, summary
from loadbench.report.blocks import Block, Chart, Code, Fold, Heading, Item, Items, Paragraph, Table
from loadbench.report.context import context
from loadbench.report.document import Advice
from loadbench.report.recommend import Recommendation
from loadbench.report.timing import time_spent
from loadbench.settings.file import command_line
from loadbench.util.formatting import count, figure, size

# An exhaustive run measures many settings; the JSON and CSV forms have them all.
SHOWN_SETTINGS = 12


def full(advice: Advice) -> list[Block]:
    sections = (
        ("Recommendations", recommendations),
        ("The best setting, to paste", to_paste),
        ("Scaling", cluster.scaling),
        ("Where training stops being input-bound", knees),
        ("Settings that ran end to end", measured),
        ("Where the time goes", time_spent),
        ("What if", what_if),
        ("Failures and warnings", doubts),
        ("This run", context),
    )
    blocks = list(summary.opening(advice))
    for title, section in sections:
        if content := list(section(advice)):
            blocks += [Heading(title), *content]
    return blocks


def single(advice: Advice) -> list[Block]:
    """What `run` prints."""
    sections = (summary.opening, remote.answer, time_spent, doubts)
    return [block for section in sections for block in section(advice)]


def scaled(advice: Advice) -> list[Block]:
    """What `scale` prints."""
    sections = (summary.opening, cluster.remedies, cluster.scaling, cluster.rank_waits, doubts)
    return [block for section in sections for block in section(advice)]


def recommendations(advice: Advice) -> Iterator[Block]:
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
    if not (forms := advice.snippets) or not advice.best or not summary.has_news(advice):
        yield from summary.paste(advice)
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
        before, after = (f"{phrases.rate(e)} ({e.basis})" for e in (step.before, step.after))
        body.append(Paragraph(f"From {before} to {after} images/s."))
    body.append(Paragraph(f"Cost: {' '.join(step.costs) or 'none found.'}", "aside"))
    body += [Code(step.command)] if step.command else []
    body += [Code(step.code, "python")] if step.code else []
    return Item(summary.step_title(step), body)


def knees(advice: Advice) -> Iterator[Block]:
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
    if sources := [c for c in advice.ceilings if c.source]:
        named = "; ".join(
            f"{phrases.compute_label(c.compute, advice) or 'the rate'}: {c.source}" for c in sources
        )
        yield Paragraph(f"Sources of the emulated rates. {named}.", "aside")
    computes = [c.compute for c in advice.ceilings if c.images_per_s][: 2 * summary.KNEE_COLUMNS]
    rows = [
        [loader.label, *(figure(cores[c], 2) if cores.get(c) else "–" for c in computes)]
        for loader in advice.loaders
        if any((cores := {row.compute: row.cores_needed or 0 for row in loader.knees}).values())
    ]
    if rows:
        names = (
            phrases.compute_label(c, advice).replace("channels_last", "NHWC") or "cores"
            for c in computes
        )
        yield Table(["Cores to feed it (predicted)", *names], rows)


def measured(advice: Advice) -> Iterator[Block]:
    points = advice.measured[:SHOWN_SETTINGS]
    if advice.command != "sweep" or not points:
        return
    columns: dict[str, Callable[[Point], str]] = {
        "Setting": lambda p: phrases.setting(p, advice),
        "verdict": lambda p: p.verdict or "",
        points[0].basis: lambda p: phrases.rate(p.rate),
        "predicted": lambda p: (
            figure(p.predicted_images_per_s, 2) if p.predicted_images_per_s else ""
        ),
        "trials": lambda p: str(p.trials),
    }
    columns = {name: cell for name, cell in columns.items() if any(map(cell, points))}
    rows = [[cell(point) for cell in columns.values()] for point in points]
    yield Table(list(columns), rows, text_columns=1 + ("verdict" in columns))
    more = f" The {len(advice.measured) - len(points)} slower ones are left out." * (
        len(advice.measured) > len(points)
    )
    yield Paragraph(f"Images per second, with 95% intervals.{more}", "aside")


def what_if(advice: Advice) -> Iterator[Block]:
    for case in advice.what_if:
        storage = (
            f", and {size(case.needs[0].storage_bytes_per_s)}/s from storage" if case.needs else ""
        )
        yield Paragraph(
            f"Predicted for {case.gpus} × {case.name}, each at {figure(case.images_per_s)} "
            f"images/s ({case.source}): these cores{storage}."
        )
        yield Table(
            ["Loader", "cores per GPU", "cores in all", "main process"],
            [
                [
                    n.label,
                    figure(n.cores_per_gpu, 2),
                    figure(n.cores_per_gpu * case.gpus, 2),
                    "keeps up" if n.main_process_keeps_up else "too slow",
                ]
                for n in case.needs
            ],
        )


def doubts(advice: Advice) -> Iterator[Block]:
    failures = [
        f"{p.what}, {count(p.trials, 'trial')} ({p.status}): {p.cause}. {p.remedy}"
        for p in advice.problems
    ]
    fixes = [f"{each.topic}: {each.text}. {each.fix}" for each in advice.findings if each.fix]
    notes = advice.notes if advice.command != "sweep" else ()
    if lines := [*failures, *advice.warnings, *fixes, *notes]:
        yield Items([Item(line) for line in lines])
    yield from (
        Code(each.traceback.rstrip(), "python") for each in advice.problems if each.traceback
    )
