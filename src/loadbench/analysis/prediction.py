"""Predict a training run from its loader's supply and its model's ceiling, measured apart."""

import math
from dataclasses import dataclass

from loadbench.analysis.stats import Estimate

# A loader that works on the GPU may take up to this share of it from the model.
MAX_CONTENTION = 0.5
# The training loop keeps a core busy launching kernels.
LOOP_CORES = 1


@dataclass(frozen=True, kw_only=True)
class Slowdown:
    """How much longer a step takes beside the loader, as a share of its time alone."""

    likely: float = 0.0
    least: float = 0.0
    most: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Interference:
    """How a loader and a model get in each other's way. With none, the slower one sets the pace."""

    blocking_steps: float = 0.0
    """The host's work on a step that loading cannot overlap, as a share of the step's time."""
    slowdown: Slowdown = Slowdown()
    copy_steps: float = 0.0
    """The GPU's wait for a batch's copy, as a share of the step's time."""
    supply_limit: float = math.inf
    """The images a second that can be loaded on the cores that the loop leaves, and pinned."""
    shares_device: bool = False
    """Whether the loader works on the GPU, where only a trial can show what that costs."""


def predict_share(supply: Estimate, ceiling: Estimate, interference: Interference) -> Estimate:
    """Predict the share of its ceiling at which a model trains on this supply."""

    def share_at(supply_ratio: float, added_steps: float) -> float:
        # Both times are in units of one undisturbed step.
        training_time = 1 + added_steps + interference.copy_steps
        loading_time = 1 / supply_ratio + interference.blocking_steps
        return 1 / max(training_time, loading_time)

    ratio = supply.over(ceiling)
    slowdown = interference.slowdown
    kept = min(interference.supply_limit / supply.value, 1)
    likely = share_at(kept * ratio.value, slowdown.likely)
    low = share_at(kept * ratio.low, slowdown.most)
    high = share_at(kept * ratio.high, slowdown.least)
    if interference.shares_device:
        low *= 1 - MAX_CONTENTION
    return Estimate(likely, low, high, "predicted")


def predict_throughput(share: Estimate, ceiling: Estimate) -> Estimate:
    """Turn a predicted share of the ceiling into images a second."""
    # The ceiling's own error matters only as far as the job runs at the ceiling.
    factor = math.exp(ceiling.log_error * share.value)
    return Estimate(
        value=ceiling.value * share.value,
        low=ceiling.value * share.low / factor,
        high=ceiling.value * share.high * factor,
        basis="predicted",
    )
