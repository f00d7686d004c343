"""How much a loader slowed the training step in its trials, and what that says of other settings.

A job can fall short of its ceiling with every batch on time. Workers that crowd the cores delay the
loop's kernel launches, and a loader that decodes on the GPU takes the GPU's time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from loadbench.analysis.prediction import Slowdown
from loadbench.analysis.samples import model_use
from loadbench.schema.plan import Job
from loadbench.schema.record import Record
from loadbench.schema.thresholds import COMPUTE_BOUND_SHARE


@dataclass(frozen=True, kw_only=True)
class SlowedStep:
    """One setting's training step, alone and beside its loader."""

    workers: int
    alone_s: float
    added_s: float
    """What the loader added to it. It is 0 if that is little, or less than the wait for data."""

    def added_steps(self, step_s: float) -> float:
        """Predict what the same loader adds to another step, as a share of that step's time."""
        if step_s <= self.alone_s:
            return self.added_s / self.alone_s
        # A longer step leaves the host more time for its launches.
        return max((self.alone_s + self.added_s) / step_s - 1, 0)


def slowed_step(repeats: Sequence[Record], job: Job) -> SlowedStep | None:
    """Summarise one setting's training trials. None unless they timed a real model off the CPU."""
    if not job.has_training_loop:
        return None
    alone_s = []
    added_s = []
    wait_s = []
    for record in repeats:
        measurement = record.measurement
        if not measurement or not measurement.steps or not measurement.ceiling_step_s:
            return None
        steps = measurement.steps
        use = model_use(record, job)
        lost_s = use.busy_share * (1 - use.speed) * steps.mean_s
        alone_s.append(measurement.ceiling_step_s)
        added_s.append(lost_s - (measurement.exchange_s or 0))
        wait_s.append(measurement.stall_share("wait") * steps.mean_s)
    if not alone_s:
        return None
    workers = repeats[0].trial.setting.workers
    step = SlowedStep(workers=workers, alone_s=fmean(alone_s), added_s=fmean(added_s))
    keeps_pace = step.alone_s >= COMPUTE_BOUND_SHARE * (step.alone_s + step.added_s)
    if keeps_pace or step.added_s <= fmean(wait_s):
        return SlowedStep(workers=workers, alone_s=step.alone_s, added_s=0)
    return step


def predict_slowdown(seen: Sequence[SlowedStep], workers: int, step_s: float) -> Slowdown:
    """Predict what a loader adds to a step of `step_s`, from its trials at any worker counts.

    More workers are taken to slow a step no less. So the nearest counts on either side bound the
    answer, and the straight line between them is the best guess.
    """
    added = {0: 0.0}
    for step in seen:
        # That a far longer step was not slowed says nothing of this one.
        is_telling = step.added_s or COMPUTE_BOUND_SHARE * step.alone_s <= step_s
        if step.workers and is_telling:
            added[step.workers] = max(step.added_steps(step_s), added.get(step.workers, 0))
    below = max(count for count in added if count <= workers)
    above = min((count for count in added if count >= workers), default=below)
    rise = (added[above] - added[below]) * (workers - below) / max(above - below, 1)
    least, most = sorted([added[below], added[above]])
    return Slowdown(likely=added[below] + rise, least=least, most=most)
