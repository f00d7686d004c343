"""Data at a URL: the reads in flight that hide its latency, and whether a local copy would pay."""

import math
from dataclasses import replace

from loadbench.analysis.evidence import Evidence
from loadbench.analysis.point import Point
from loadbench.analysis.stats import Estimate
from loadbench.schema.base import Frozen
from loadbench.schema.trial import Pipeline

READERS = "readers"
# Single trials, and predictions from them, do not tell rates apart that are closer than this.
NOTABLE_GAIN = 1.1


class LocalCopy(Frozen):
    """Every figure is predicted, for a disk that keeps up."""

    images_per_s: float
    copy_s: float
    repaid_epochs: int


class Remote(Frozen):
    latency_s: float
    bandwidth_bytes_per_s: float
    supply_by_readers: dict[int, Estimate]
    """For the best pipeline, with all else the same."""
    enough_readers: int | None
    """The fewest that supply about as much as any. None if the most that were tried still gain."""
    local_copy: LocalCopy | None
    """None where it would not pay."""


def remote(evidence: Evidence, best: Point | None) -> Remote | None:
    storage = evidence.results.storage
    if not best or not storage or storage.latency_s is None:
        return None
    supplies = _by_readers(evidence, best.setting.pipeline)
    top = max((each.value for each in supplies.values()), default=0)
    wanted = min(top / NOTABLE_GAIN, best.ceiling_images_per_s or math.inf)
    enough = next((n for n, each in supplies.items() if each.value >= wanted), None)
    return Remote(
        latency_s=storage.latency_s,
        bandwidth_bytes_per_s=storage.sequential_bytes_per_s,
        supply_by_readers=supplies,
        enough_readers=None if best.limit == "latency" else enough,
        local_copy=_local_copy(evidence, best, storage.sequential_bytes_per_s),
    )


def _by_readers(evidence: Evidence, pipeline: Pipeline) -> dict[int, Estimate]:
    def rest(each: Pipeline) -> Pipeline:
        return replace(each, options=tuple(pair for pair in each.options if pair[0] != READERS))

    found = {
        int(dict(each.pipeline.options)[READERS]): measured
        for each in evidence.plan.candidates
        if each.pipeline != rest(each.pipeline) == rest(pipeline)
        and (measured := evidence.supply_model(each.pipeline).measured)
    }
    shared = set.intersection(*map(set, found.values())) if len(found) > 1 else set()
    return {readers: found[readers][max(shared)] for readers in sorted(found) if shared}


def _local_copy(evidence: Evidence, best: Point, bytes_per_s: float) -> LocalCopy | None:
    """The cost per image includes the transfer's, so the prediction errs on the low side."""
    results, costs = evidence.results, evidence.costs(best.setting.pipeline)
    if not costs or best.limit not in ("latency", "bandwidth"):
        return None
    rate = min(costs.images_per_s(results.machine.cores), best.ceiling_images_per_s or math.inf)
    if rate < NOTABLE_GAIN * best.images_per_s:
        return None
    copy_s, saved_s = (
        results.data.size_bytes / bytes_per_s,
        best.epoch_s * (1 - best.images_per_s / rate),
    )
    return LocalCopy(images_per_s=rate, copy_s=copy_s, repaid_epochs=math.ceil(copy_s / saved_s))
