"""Find a loader's knee: the fewest workers with which it keeps up with the model.

On a plot of throughput against workers, the line rises and then flattens at the model's ceiling.
The knee is that bend. With no model, it is where the loader's own supply stops rising.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from loadbench.analysis.evidence import Evidence
from loadbench.analysis.feasible import usable_computes, usable_workers
from loadbench.analysis.stats import Basis, Estimate
from loadbench.schema.axes import Compute
from loadbench.schema.thresholds import COMPUTE_BOUND_SHARE
from loadbench.schema.trial import Pipeline


@dataclass(frozen=True)
class Knee:
    """The fewest workers that keep up, which is to reach `COMPUTE_BOUND_SHARE` of the ceiling."""

    workers: int | None
    """The best guess. None if no count seems to keep up."""
    low: int | None
    """The fewest that might. None if every count surely falls short."""
    high: int | None
    """The fewest that surely do. None if no count surely does."""
    basis: Basis
    unsure: tuple[int, ...]
    """The counts below `high` that might keep up. Measuring one of them narrows the range."""
    fed_at: int | None
    """The fewest whose supply alone surely suffices. With no knee, contention takes the rest."""


def knee(evidence: Evidence, pipeline: Pipeline, compute: Compute) -> Knee | None:
    """Find a pipeline's knee at one setting of the training step.

    Returns:
        The knee and its range, or None if the pair failed or nothing is known of it.
    """
    if evidence.job.loader_only:
        shares = _shares_of_top_supply(evidence, pipeline, compute)
    else:
        shares = _shares_of_ceiling(evidence, pipeline, compute)
    if not shares or compute not in usable_computes(evidence, pipeline):
        return None

    might = [workers for workers, share in shares.items() if share.high >= COMPUTE_BOUND_SHARE]
    likely = [workers for workers, share in shares.items() if share.value >= COMPUTE_BOUND_SHARE]
    surely = [workers for workers, share in shares.items() if share.low >= COMPUTE_BOUND_SHARE]
    unsure = might
    if surely:
        unsure = [workers for workers in might if workers < min(surely)]
    if likely:
        deciding_share = shares[min(likely)]
    else:
        deciding_share = max(shares.values(), key=lambda share: share.value)
    return Knee(
        workers=min(likely, default=None),
        low=min(might, default=None),
        high=min(surely, default=None),
        basis=deciding_share.basis,
        unsure=tuple(unsure),
        fed_at=_fewest_that_supply_enough(evidence, pipeline, compute, shares),
    )


def _shares_of_ceiling(
    evidence: Evidence, pipeline: Pipeline, compute: Compute
) -> dict[int, Estimate]:
    shares = {}
    for workers in usable_workers(evidence, pipeline):
        if share := evidence.share(evidence.plan.setting(pipeline, workers, compute)):
            shares[workers] = share
    return shares


def _shares_of_top_supply(
    evidence: Evidence, pipeline: Pipeline, compute: Compute
) -> dict[int, Estimate]:
    rates = {}
    for workers in usable_workers(evidence, pipeline):
        setting = evidence.plan.setting(pipeline, workers, compute)
        if rate := evidence.throughput(setting):
            rates[setting] = rate
    if not rates:
        return {}
    # A prediction serves as the yardstick only where nothing was measured.
    measured = [setting for setting, rate in rates.items() if rate.trials]
    top = max(measured or rates, key=lambda setting: rates[setting].value)
    shares = {}
    for setting in rates:
        if share := evidence.gain(setting, top):
            shares[setting.workers] = share
    return shares


def _fewest_that_supply_enough(
    evidence: Evidence, pipeline: Pipeline, compute: Compute, counts: Iterable[int]
) -> int | None:
    ceiling = evidence.ceiling(compute)
    if not ceiling:
        return None
    for workers in counts:
        if workers == 0:
            continue  # The main process cannot load while it trains, however fast it is alone.
        supply = evidence.supply(evidence.plan.setting(pipeline, workers, compute))
        if supply and supply.low >= ceiling.high:
            return workers
    return None
