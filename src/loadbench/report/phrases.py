"""Figures and verdicts in words. No figure gets more digits than its interval can bear."""

import math

from loadbench.analysis.point import Point
from loadbench.analysis.stats import Estimate
from loadbench.report.document import Advice, KneeRow
from loadbench.schema.axes import Compute
from loadbench.util.formatting import count, figure

LIMITS = {
    "cpu": "every usable core is busy",
    "workers": "the workers are busy while cores sit idle",
    "main-process": "the main process is the limit",
    "storage": "the workers wait for storage",
    "latency": "the server's latency is the limit",
    "bandwidth": "the bandwidth from the server is the limit",
    "waiting": "the workers wait, though not for the CPU or a local disk",
    "contention": "the loader takes the device from the model",
}
PHASES = {
    "wait": "waiting for data",
    "transfer": "waiting for the copy",
    "step": "emulated step",
    "exchange": "exchanging gradients",
    "model": "your loop",
}


def rounded(estimate: Estimate) -> str:
    return figure(estimate.value, 3 if estimate.log_error < 0.03 else 2)


def rate(estimate: Estimate) -> str:
    percent = 100 * math.expm1(estimate.log_error)
    return rounded(estimate) + (f" ±{percent:.0f}%" if percent >= 0.5 else "")


def gain(ratio: Estimate) -> str:
    places = 2 if ratio.log_error < 0.05 else 1
    value, low, high = (f"{each:.{places}f}" for each in (ratio.value, ratio.low, ratio.high))
    return f"{value}×" if low == high else f"{value}× ({low}–{high})"


def setting(point: Point, advice: Advice) -> str:
    parts = [point.label, count(point.workers, "worker")]
    if advice.job.device == "cuda":
        parts.append("pinned" if point.pin_memory else "unpinned")
    compute = compute_label(point.setting.compute, advice)
    return ", ".join([*parts, compute] if compute else parts)


def compute_label(compute: Compute, advice: Advice) -> str:
    """Empty where the compute settings play no part."""
    batches = len({ceiling.compute.batch_size for ceiling in advice.ceilings}) > 1
    emulation = advice.job.emulation
    if (
        advice.job.loader_only
        or advice.command == "watch"
        or (emulation and len(emulation.rates) == 1)
    ):
        return f"batch {compute.batch_size}" if batches else ""
    return compute.label(batch=batches)


def outcome(point: Point) -> str:
    """A setting's verdict, with its evidence."""
    speed = f"{rate(point.rate)} images/s ({point.basis})"
    why = f"; {LIMITS[point.limit]}" if point.limit else ""
    if point.straggler is not None and point.limit:
        why = f"; rank {point.straggler}'s loader holds up the others"
    share, ceiling = point.ceiling_share, point.ceiling_images_per_s
    if not share or not ceiling:
        return f"{speed}{why}"
    part = f"{share.value:.0%}"
    if point.verdict == "borderline":
        part = f"{100 * share.low:.0f}–{share.high:.0%}"
    return f"{point.verdict} at {speed}, {part} of the ceiling of {figure(ceiling)}{why}"


def knee(row: KneeRow) -> str:
    mark = "*" if row.basis == "predicted" else ""
    if row.low is None and row.fed_at is not None:
        return f"fed at {row.fed_at}{mark}"
    if row.low is None:
        return f"input-bound{mark}"
    if row.high is None:
        return f"borderline {row.low}+{mark}"
    return (str(row.low) if row.low == row.high else f"{row.low}–{row.high}") + mark


def banner(advice: Advice) -> str | None:
    """What every output of an emulated run starts with."""
    if not (emulation := advice.job.emulation):
        return None
    return emulation_notice(emulation.name, emulation.by_default)


def emulation_notice(name: str, by_default: bool) -> str:
    if by_default:
        return (
            f"EMULATED {name}: no GPU was found. Loading is real; the training step is not. "
            "To train for real on the CPU, add --device cpu."
        )
    return f"EMULATED {name}: loading is real; the training step is not."
