"""The comparison of two runs, A and B: the document that `loadbench compare` prints."""

from typing import Literal

from loadbench.analysis.compare import (
    Mismatch,
    Outcome,
    PhaseChange,
    RatePair,
    ceiling_pairs,
    mismatches,
    new_failures,
    setting_pairs,
    shared_settings,
    supply_pairs,
)
from loadbench.analysis.evidence import Evidence
from loadbench.analysis.stats import Estimate
from loadbench.report import phrases
from loadbench.report.blocks import Block, Heading, Paragraph, Table
from loadbench.report.environment_diff import Change, environment_diff
from loadbench.schema.base import Frozen
from loadbench.schema.plan import Job
from loadbench.schema.results import Results
from loadbench.schema.trial import Setting
from loadbench.util.formatting import count


class Difference(Frozen):
    """One figure, in images a second, from both runs."""

    what: str
    headline: bool
    """Whether it is the runs' own answer, the baseline or the best, and not a supporting trial."""
    a: Estimate
    b: Estimate
    ratio: Estimate
    """B over A."""
    outcome: Outcome
    phase: str | None = None
    """The part of a step that changed the most, in the direction of the whole."""
    phase_s_per_image: float | None = None


class Comparison(Frozen):
    """Everything that differs between two runs. Its JSON is what `--format json` prints."""

    report_version: Literal[1] = 1
    emulated: bool
    differences: tuple[Difference, ...]
    environment: tuple[Change, ...]
    """The likeliest explanation first."""
    failures: tuple[str, ...]
    """What ran in A and only failed in B."""
    warnings: tuple[str, ...]
    """Why the runs are not comparable."""

    def slower_by(self, share: float) -> list[Difference]:
        """List the headline figures in which B is surely slower, and by more than this share."""
        headlines = [difference for difference in self.differences if difference.headline]
        return [
            difference
            for difference in headlines
            if difference.outcome == "slower" and difference.ratio.value < 1 - share
        ]


def compare(first: Results, second: Results) -> Comparison:
    """Compare two runs' speeds and environments.

    Args:
        first: Run A, the reference.
        second: Run B, which is judged against it.

    Example:
        comparison = compare(load(Path("last-week")), load(Path("today")))
        for difference in comparison.slower_by(0.05):
            print(sentence(difference))
    """
    a = Evidence(first)
    b = Evidence(second)
    differences = _setting_differences(a, b)
    for setting, rates in supply_pairs(a, b).items():
        differences.append(_difference(f"supply of {_loader_name(a, setting)}", rates))
    for compute, rates in ceiling_pairs(a, b).items():
        step = compute.label(batch=True)
        if first.loop:
            step = f"batch {compute.batch_size}"
        differences.append(_difference(f"ceiling at {step}", rates))
    changed_phases = [difference.phase for difference in differences if difference.phase]
    in_loader = not changed_phases or changed_phases[0] == "wait"
    return Comparison(
        emulated=bool(a.job.emulation or b.job.emulation),
        differences=tuple(differences),
        environment=tuple(environment_diff(first, second, in_loader=in_loader)),
        failures=_failure_sentences(a, b),
        warnings=tuple(_warning(kind, first, second) for kind in mismatches(first, second)),
    )


def blocks(comparison: Comparison) -> list[Block]:
    """Lay out a comparison for any renderer: notices, the answer, the figures, the environment."""
    page: list[Block] = []
    if comparison.emulated:
        page.append(Paragraph(phrases.banner("GPU", by_default=False), "notice"))
    page += [Paragraph(f"Not comparable. {text}", "notice") for text in comparison.warnings]
    page += [Paragraph(text, "lead") for text in comparison.failures]
    for difference in comparison.differences:
        if difference.headline:
            page.append(Paragraph(sentence(difference), "lead"))

    if comparison.differences:
        rows = [_row(difference) for difference in comparison.differences]
        page.append(Table(["Images per second", "A", "B", "B against A"], rows))
    else:
        page.append(Paragraph("The runs have no trial in common.", "lead"))

    if comparison.environment:
        rows = [[change.what, change.a, change.b] for change in comparison.environment]
        page.append(Heading("What differs, the likeliest cause first"))
        page.append(Table(["", "A", "B"], rows, text_columns=3))
    else:
        page.append(Paragraph("Nothing that was recorded differs between the two environments."))
    return page


def sentence(difference: Difference) -> str:
    """Say how B stands against A in one figure, and in which phase of a step it differs."""
    if difference.outcome == "within noise":
        return f"{difference.what}: B is within noise of A ({_interval(difference)})."
    text = (
        f"{difference.what}: B is {abs(difference.ratio.value - 1):.0%} {difference.outcome} "
        f"({_interval(difference)}, {difference.ratio.basis})."
    )
    if difference.phase and difference.phase_s_per_image:
        phase = phrases.PHASES.get(difference.phase, f"the {difference.phase} phase")
        ms_per_image = 1000 * difference.phase_s_per_image
        text += f" The difference is in {phase}: {ms_per_image:+.2f} ms an image."
    return text


def _setting_differences(a: Evidence, b: Evidence) -> list[Difference]:
    batch_sizes = {setting.compute.batch_size for setting in shared_settings(a, b)}
    differences = []
    for pair in setting_pairs(a, b):
        loader_a = _loader_name(a, pair.in_a)
        if pair.in_a == pair.in_b and a.results.loop:  # Its step's settings are not known.
            what = loader_a
        elif pair.in_a == pair.in_b:
            what = f"{loader_a}, {pair.in_a.compute.label(batch=len(batch_sizes) > 1)}"
        else:
            what = f"{pair.role}: {loader_a} / {_loader_name(b, pair.in_b)}"
        differences.append(
            _difference(what, pair.rates, headline=bool(pair.role), change=pair.main_change)
        )
    return differences


def _difference(
    what: str, rates: RatePair, *, headline: bool = False, change: PhaseChange | None = None
) -> Difference:
    difference = Difference(
        what=what, headline=headline, a=rates.a, b=rates.b, ratio=rates.ratio, outcome=rates.outcome
    )
    if not change:
        return difference
    return difference.model_copy(
        update={"phase": change.phase, "phase_s_per_image": change.s_per_image}
    )


def _loader_name(evidence: Evidence, setting: Setting) -> str:
    return f"{evidence.plan.candidate(setting.pipeline).label}, {count(setting.workers, 'worker')}"


def _failure_sentences(a: Evidence, b: Evidence) -> tuple[str, ...]:
    sentences = [
        f"{_loader_name(b, record.trial.setting)} fails in B: {record.failure.cause}."
        for record in new_failures(a, b)
        if record.failure
    ]
    return tuple(dict.fromkeys(sentences))


def _warning(mismatch: Mismatch, a: Results, b: Results) -> str:
    job_a = a.plan.job
    job_b = b.plan.job
    match mismatch:
        case Mismatch.SAMPLES if a.loop and b.loop:
            return "The scripts read different datasets."
        case Mismatch.SAMPLES:
            return "The runs read different samples. Use the same DATA, --samples and --seed."
        case Mismatch.RANKS:
            return f"A has {count(len(a.members) or 1, 'rank')}, and B has {len(b.members) or 1}."
        case Mismatch.TRAINING_STEP:
            return f"A has {_training_step(job_a)}, and B has {_training_step(job_b)}."
        case Mismatch.EMULATED_RATES:
            return "The emulated rates differ."
        case Mismatch.IMAGE_SIZE:
            return f"A has image_size {job_a.image_size}, and B has {job_b.image_size}."
        case Mismatch.AUGMENT:
            return f"A has augment {job_a.augment}, and B has {job_b.augment}."
        case Mismatch.EMULATED_MODEL:
            return f"A has model {job_a.model}, and B has {job_b.model}."
        case Mismatch.BUSY_REFERENCE:
            return "Other programs took CPU time from A. Repeat it once they have stopped."


def _training_step(job: Job) -> str:
    if job.loader_only:
        return "no model"
    if job.emulation:
        return f"an emulated {job.emulation.name}"
    return f"a real {job.model}"


def _row(difference: Difference) -> list[str]:
    change = _interval(difference)
    if difference.outcome == "within noise":
        change = "within noise"
    return [difference.what, phrases.rate(difference.a), phrases.rate(difference.b), change]


def _interval(difference: Difference) -> str:
    return f"{difference.ratio.low - 1:+.0%} to {difference.ratio.high - 1:+.0%}"
