"""Figures for data at a URL: the supply by reads in flight, and the rate from a local copy."""

import math
from dataclasses import replace

from loadbench.analysis.evidence import Evidence
from loadbench.analysis.point import Point
from loadbench.analysis.stats import Estimate
from loadbench.schema.trial import Pipeline

# Single trials, and predictions from them, do not tell rates apart that are closer than this.
NOTABLE_GAIN = 1.1


def supply_by_readers(evidence: Evidence, pipeline: Pipeline) -> dict[int, Estimate]:
    """Tabulate a pipeline's measured supply by its reads in flight, with all else the same.

    The counts rise. The table is empty unless two of them ran with the same number of workers.
    """
    knob = evidence.plan.candidate(pipeline).readers_knob
    if not knob:
        return {}
    supplies = {}  # By reads in flight, then by workers.
    for candidate in evidence.plan.candidates:
        readers = dict(candidate.pipeline.options).get(knob)
        if readers is None or _without(candidate.pipeline, knob) != _without(pipeline, knob):
            continue
        if measured := evidence.supply_model(candidate.pipeline).measured:
            supplies[int(readers)] = measured
    if len(supplies) < 2:
        return {}
    common_workers = set.intersection(*(set(by_workers) for by_workers in supplies.values()))
    if not common_workers:
        return {}
    workers = max(common_workers)
    return {readers: supplies[readers][workers] for readers in sorted(supplies)}


def local_images_per_s(evidence: Evidence, point: Point) -> float | None:
    """Predict a setting's rate from a local disk that keeps up.

    The cost of an image includes the transfer's, so the prediction errs on the low side.
    """
    costs = evidence.costs(point.setting.pipeline)
    if not costs:
        return None
    supply = costs.images_per_s(evidence.results.machine.cores)
    return min(supply, point.ceiling_images_per_s or math.inf)


def _without(pipeline: Pipeline, knob: str) -> Pipeline:
    options = tuple((name, value) for name, value in pipeline.options if name != knob)
    return replace(pipeline, options=options)
