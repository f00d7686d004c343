"""What `verify` prints."""

from loadbench.report.blocks import Block, Item, Items, Paragraph, Table
from loadbench.verify.findings import Finding, Verification

# A dataset can have thousands of odd files; --json lists them all.
SHOWN_NOTES = 20


def blocks(result: Verification) -> list[Block]:
    columns = ["Backend", "result", "samples", "pixels", "crop area", "classes"]
    legend = (
        "pixels: the mean difference from stock, in levels of 255. crop area: the mean share of "
        "the image, and stock's. classes: distinct in a batch, and under a uniform shuffle."
    )
    lines = [f"{each.label}: {text}." for each in result.backends for text in each.mismatches]
    lines += [f"{each.label} has {each.caveat}." for each in result.backends if each.caveat]
    lines += result.notes[:SHOWN_NOTES]
    if (more := len(result.notes) - SHOWN_NOTES) > 0:
        lines.append(f"{more:,} more notes are in the output of --json.")
    table = Table(columns, [_row(each) for each in result.backends], text_columns=2)
    return [
        table,
        Paragraph(legend, "aside"),
        *([Items([Item(line) for line in lines])] if lines else []),
    ]


def _row(finding: Finding) -> list[str]:
    start, figures = [finding.label, "MISMATCH" if finding.mismatches else "ok"], finding.figures
    if not figures:
        return [*start, "–", "–", "–", "–"]
    return [
        *start,
        f"{figures.samples - len(figures.missing)}/{figures.samples}",
        "–" if figures.pixel_difference is None else f"{figures.pixel_difference:.2f}",
        f"{figures.crop_area:.2f}/{figures.stock_crop_area:.2f}",
        f"{figures.classes_per_batch:.0f}/{figures.uniform_classes_per_batch:.0f}",
    ]
