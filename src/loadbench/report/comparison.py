"""What `compare` prints."""

from loadbench.analysis.compare import Comparison, Difference
from loadbench.analysis.compare import compare as compare
from loadbench.report import phrases
from loadbench.report.blocks import Block, Heading, Paragraph, Table


def blocks(comparison: Comparison) -> list[Block]:
    found: list[Block] = []
    if comparison.emulated:
        found.append(Paragraph("EMULATED: loading is real; the training step is not.", "notice"))
    found += [Paragraph(f"Not comparable. {text}", "notice") for text in comparison.warnings]
    found += [Paragraph(text, "lead") for text in comparison.failures]
    headlines = [each for each in comparison.differences if each.headline]
    found += [Paragraph(sentence(each), "lead") for each in headlines]
    if comparison.differences:
        rows = [
            [d.what, phrases.rate(d.a), phrases.rate(d.b), _change(d)]
            for d in comparison.differences
        ]
        found.append(Table(["Images per second", "A", "B", "B against A"], rows))
    else:
        found.append(Paragraph("The runs have no trial in common.", "lead"))
    if comparison.environment:
        rows = [[change.what, change.a, change.b] for change in comparison.environment]
        return [
            *found,
            Heading("What differs, the likeliest cause first"),
            Table(["", "A", "B"], rows, text_columns=3),
        ]
    return [*found, Paragraph("Nothing that was recorded differs between the two environments.")]


def sentence(difference: Difference) -> str:
    if difference.outcome == "within noise":
        return f"{difference.what}: B is within noise of A ({_interval(difference)})."
    text = (
        f"{difference.what}: B is {abs(difference.ratio.value - 1):.0%} {difference.outcome} "
        f"({_interval(difference)}, {difference.ratio.basis})."
    )
    if difference.phase and difference.phase_s_per_image:
        phase = phrases.PHASES.get(difference.phase, f"the {difference.phase} phase")
        text += (
            f" The difference is in {phase}: "
            f"{1000 * difference.phase_s_per_image:+.2f} ms an image."
        )
    return text


def _change(difference: Difference) -> str:
    return "within noise" if difference.outcome == "within noise" else _interval(difference)


def _interval(difference: Difference) -> str:
    return f"{difference.ratio.low - 1:+.0%} to {difference.ratio.high - 1:+.0%}"
