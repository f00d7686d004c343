"""Figures and verdicts in words. No figure gets more digits than its interval can bear."""

import math

from loadbench.analysis.loaders import KneeRow
from loadbench.analysis.point import Point
from loadbench.analysis.stats import Estimate
from loadbench.report.document import Advice
from loadbench.schema.axes import Compute
from loadbench.util.formatting import count, figure

# With a wider interval than this, about 3%, a rate's third digit would be noise.
THREE_DIGIT_LOG_ERROR = 0.03
# With a wider interval than this, about 5%, a ratio's second decimal would be noise.
TWO_DECIMAL_LOG_ERROR = 0.05
# A smaller error would be printed as ±0%.
MIN_SHOWN_ERROR_PERCENT = 0.5

NO_FIGURE = "–"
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
    """Write a figure with two or three digits, as its interval allows."""
    if estimate.log_error < THREE_DIGIT_LOG_ERROR:
        return figure(estimate.value, 3)
    return figure(estimate.value, 2)


def rate(estimate: Estimate) -> str:
    """Write a rate with its error, such as "480 ±11%"."""
    error_percent = 100 * math.expm1(estimate.log_error)
    if error_percent >= MIN_SHOWN_ERROR_PERCENT:
        return f"{rounded(estimate)} ±{error_percent:.0f}%"
    return rounded(estimate)


def gain(ratio: Estimate) -> str:
    """Write a ratio with its interval, such as "1.7× (1.6–1.9)"."""
    decimals = 1
    if ratio.log_error < TWO_DECIMAL_LOG_ERROR:
        decimals = 2
    value = f"{ratio.value:.{decimals}f}"
    low = f"{ratio.low:.{decimals}f}"
    high = f"{ratio.high:.{decimals}f}"
    if low == high:
        return f"{value}×"
    return f"{value}× ({low}–{high})"


def setting(point: Point, advice: Advice) -> str:
    """Name a setting, such as "turbo, 2 workers, fp16"."""
    parts = [point.label, count(point.workers, "worker")]
    if advice.job.device == "cuda":
        parts.append("pinned" if point.pin_memory else "unpinned")
    if compute := compute_label(point.setting.compute, advice):
        parts.append(compute)
    return ", ".join(parts)


def compute_label(compute: Compute, advice: Advice) -> str:
    """Name a compute setting. The name is empty where compute settings play no part."""
    batch_sizes = {ceiling.compute.batch_size for ceiling in advice.ceilings}
    batch_size_varies = len(batch_sizes) > 1
    emulation = advice.job.emulation
    has_one_emulated_rate = emulation is not None and len(emulation.rates) == 1
    if advice.job.loader_only or advice.command == "watch" or has_one_emulated_rate:
        if batch_size_varies:
            return f"batch {compute.batch_size}"
        return ""
    return compute.label(batch=batch_size_varies)


def compute_heading(compute: Compute, advice: Advice) -> str:
    """Name a compute setting briefly enough to head a column."""
    return compute_label(compute, advice).replace("channels_last", "NHWC")


def outcome(point: Point) -> str:
    """Give a setting's verdict, with its rate and its limit."""
    text = f"{rate(point.rate)} images/s ({point.basis})"
    share = point.ceiling_share
    ceiling = point.ceiling_images_per_s
    if share and ceiling:
        percent = f"{share.value:.0%}"
        if point.verdict == "borderline":
            percent = f"{100 * share.low:.0f}–{share.high:.0%}"
        text = f"{point.verdict} at {text}, {percent} of the ceiling of {figure(ceiling)}"
    if not point.limit:
        return text
    if point.straggler is not None:
        return f"{text}; rank {point.straggler}'s loader holds up the others"
    return f"{text}; {LIMITS[point.limit]}"


def knee(row: KneeRow) -> str:
    """Write one cell of a table of knees. A star marks a prediction."""
    if row.low is None and row.fed_at is not None:
        text = f"fed at {row.fed_at}"
    elif row.low is None:
        text = "input-bound"
    elif row.high is None:
        text = f"borderline {row.low}+"
    elif row.low == row.high:
        text = str(row.low)
    else:
        text = f"{row.low}–{row.high}"
    if row.basis == "predicted":
        text += "*"
    return text


def banner(advice: Advice) -> str | None:
    """Return the notice that starts every output of an emulated run."""
    emulation = advice.job.emulation
    if not emulation:
        return None
    return emulation_notice(emulation.name, emulation.by_default)


def emulation_notice(name: str, by_default: bool) -> str:
    """Say what is emulated, and why if the user did not ask for it."""
    if by_default:
        return (
            f"EMULATED {name}: no GPU was found. Loading is real; the training step is not. "
            "To train for real on the CPU, add --device cpu."
        )
    return f"EMULATED {name}: loading is real; the training step is not."
