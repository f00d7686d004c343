"""Find the one thing that a loader needs in order to keep up with a ceiling."""

import math
from collections.abc import Mapping
from typing import Literal

from loadbench.analysis import verdict as verdicts
from loadbench.analysis.evidence import Evidence
from loadbench.analysis.knee import Knee
from loadbench.analysis.prediction import LOOP_CORES
from loadbench.analysis.stats import Basis, Estimate
from loadbench.schema.axes import Compute
from loadbench.schema.base import Frozen
from loadbench.schema.thresholds import COMPUTE_BOUND_SHARE
from loadbench.schema.trial import Pipeline

# A job that the trials cannot tell from the line is near it if it ran at this share of its ceiling,
# and surely reaches the second. Any other such job was only measured badly.
NEAR_SHARE = 0.9
SURE_NEAR_SHARE = 0.8
# Where workers were seen to slow the loop, the threads that pin and pass on batches get a core too.
CROWDING_CORES = 1


class Requirement(Frozen):
    """What keeps the model fed: workers, cores or reads. Where nothing does, the share reached."""

    unit: Literal["workers", "cores", "bytes_per_s", "share"]
    amount: float
    basis: Basis = "predicted"


def just_keeps_up(share: Estimate) -> bool:
    """Tell whether a share of the ceiling is too near the line to put on either side of it."""
    spans_the_line = share.low < COMPUTE_BOUND_SHARE <= share.high
    return spans_the_line and share.value >= NEAR_SHARE and share.low >= SURE_NEAR_SHARE


def requirement(
    evidence: Evidence,
    pipeline: Pipeline,
    compute: Compute,
    knee: Knee,
    limit: verdicts.Limit | None,
) -> Requirement | None:
    """Say what a pipeline needs at one setting of the step. None if too little was measured.

    Args:
        evidence: The run.
        pipeline: The loader.
        compute: The setting of the step, whose ceiling is the demand.
        knee: The pipeline's knee at that setting.
        limit: What holds the pipeline back at its highest supply.
    """
    shares = _measured_shares(evidence, pipeline, compute)
    if enough := _enough_workers(evidence, knee, shares):
        return enough

    ceiling = evidence.ceiling(compute)
    model = evidence.supply_model(pipeline)
    if not ceiling or not model.measured:
        return None
    demand = ceiling.value
    top_workers = max(model.measured, key=lambda workers: model.measured[workers].value)
    shortfall = demand / model.measured[top_workers].value
    costs = model.costs
    if predicted := evidence.share(evidence.plan.setting(pipeline, top_workers, compute)):
        shares.setdefault(top_workers, predicted)
    if not costs or costs.serial_images_per_s < demand:
        return _highest_share(shares)

    cores_here = evidence.results.machine.cores
    cores = demand * costs.cpu_s_per_image + _other_cores(evidence, pipeline)
    more_cores = Requirement(unit="cores", amount=max(math.ceil(cores), math.floor(cores_here) + 1))
    has_enough_supply = shortfall * COMPUTE_BOUND_SHARE <= 1
    if has_enough_supply:
        if evidence.job.has_training_loop and cores > cores_here:
            return more_cores
        return _highest_share(shares)

    if limit == "gpu-decoder":  # Neither cores nor workers would add to it.
        return _highest_share(shares)
    if limit in ("storage", "bandwidth", "latency"):
        bytes_per_s = demand * evidence.results.data.bytes_per_image
        return Requirement(unit="bytes_per_s", amount=bytes_per_s)
    if limit == "cpu" and evidence.results.series == "busy":
        # Other programs held some cores, so falling short does not show that these are too few.
        return Requirement(unit="cores", amount=math.ceil(cores))
    if cores > cores_here or limit == "cpu":
        return more_cores
    if limit == "workers" or top_workers == 0:
        return Requirement(unit="workers", amount=math.ceil(max(top_workers, 1) * shortfall))
    return _highest_share(shares)


def _other_cores(evidence: Evidence, pipeline: Pipeline) -> int:
    """Count the cores that a GPU job needs beside its loader's, even if the GPU was emulated."""
    if evidence.job.model_on_cpu:
        return 0
    settings = [each for each in evidence.measured_settings() if each.pipeline == pipeline]
    if any(evidence.is_crowded(setting) for setting in settings):
        return LOOP_CORES + CROWDING_CORES
    return LOOP_CORES


def _measured_shares(
    evidence: Evidence, pipeline: Pipeline, compute: Compute
) -> dict[int, Estimate]:
    """Map each worker count that ran end to end to the highest share of the ceiling it reached."""
    shares: dict[int, Estimate] = {}
    for setting in evidence.measured_settings():
        share = evidence.share(setting)
        if setting.pipeline != pipeline or setting.compute != compute or not share:
            continue
        if share.value >= shares.get(setting.workers, share).value:
            shares[setting.workers] = share
    return shares


def _enough_workers(
    evidence: Evidence, knee: Knee, shares: Mapping[int, Estimate]
) -> Requirement | None:
    """Take the knee, or fewer workers if those were seen to keep up, if only just."""
    options = [
        Requirement(unit="workers", amount=workers, basis=share.basis)
        for workers, share in shares.items()
        if just_keeps_up(share) or share.value >= COMPUTE_BOUND_SHARE
    ]
    if knee.workers is not None:
        options.append(Requirement(unit="workers", amount=knee.workers, basis=knee.basis))
    fewest = min(options, key=lambda option: option.amount, default=None)
    if fewest and fewest.amount == 0 and evidence.job.emulation:
        # A real loop needs the main process's core for itself.
        return Requirement(unit="workers", amount=1)
    return fewest


def _highest_share(shares: Mapping[int, Estimate]) -> Requirement | None:
    if not shares:
        return None
    highest = max(shares.values(), key=lambda share: share.value)
    return Requirement(unit="share", amount=highest.value, basis=highest.basis)
