"""Say that the GPU waits for the training loop to launch its kernels, and what would help."""

from collections.abc import Iterator

from loadbench.analysis.point import Point
from loadbench.report.blocks import Block, Code, Item, Items, Paragraph
from loadbench.report.document import Advice
from loadbench.report.remedies import LaunchRemedy
from loadbench.schema.thresholds import COMPUTE_BOUND_SHARE
from loadbench.util.formatting import figure


def cause(point: Point, advice: Advice) -> str:
    """Give the evidence that a launch-bound setting is so."""
    timed = point.launches
    assert timed
    if advice.command == "watch":
        return f"Once it has its batch, the GPU is busy {timed.gpu_utilization:.0%} of the time."
    launch_ms = figure(1000 * min(timed.launch_s, timed.step_s), 2)
    step_ms = figure(1000 * timed.step_s, 2)
    text = f"Even with no loader, launching kernels takes {launch_ms} ms of a {step_ms} ms step"
    if timed.gpu_utilization is not None:
        text += f", and the GPU is busy {timed.gpu_utilization:.0%} of the time"
    share = point.ceiling_share
    if share and share.value < COMPUTE_BOUND_SHARE:
        return f"{text}. Loading slows the loop by another {1 - share.value:.0%}."
    return f"{text}."


def suggestions(advice: Advice) -> Iterator[str]:
    """Name the remedies in one sentence, for the summary."""
    if not advice.launch_remedies:
        return
    *names, last = [_name_with_flags(remedy) for remedy in advice.launch_remedies]
    listed = last
    if names:
        listed = f"{', '.join(names)} or {last}"
    if advice.recommendations:
        yield f"The GPU then waits for Python to launch its work. Try {listed}."
    else:
        yield f"To keep the GPU busy, try {listed}."


def remedies(advice: Advice) -> Iterator[Block]:
    """Give each remedy with its cost and its code."""
    if not advice.launch_remedies:
        return
    yield Paragraph(
        "The training loop hands the GPU its work one small program, or kernel, at a time. Here "
        "the GPU finishes them faster than the loop can launch them. A larger batch gives each "
        "kernel more to do, torch.compile joins kernels, and CUDA graphs launch many at once. "
        "The gains of these changes were not measured."
    )
    yield Items([_item(remedy) for remedy in advice.launch_remedies])


def _name_with_flags(remedy: LaunchRemedy) -> str:
    if remedy.flags:
        return f"{remedy.title} ({remedy.flags})"
    return remedy.title


def _item(remedy: LaunchRemedy) -> Item:
    body: list[Paragraph | Code] = [Paragraph(remedy.cost, "aside"), Code(remedy.code, "python")]
    if remedy.flags:
        body.append(Paragraph(f"To measure it, add {remedy.flags}.", "aside"))
    return Item(f"Try {remedy.title}", body)
