"""Select the settings that a report sets side by side."""

from dataclasses import dataclass

from loadbench.analysis import choice
from loadbench.analysis.evidence import Evidence
from loadbench.schema.trial import Setting

# A setting that ran this much faster than the best, though not surely so, deserves a mention.
NOTABLE_LEAD = 1.05


@dataclass(frozen=True, kw_only=True)
class Selection:
    best: Setting | None = None
    leader: Setting | None = None
    """A setting that ran faster than the best, but not surely so."""
    stock: Setting | None = None
    tuned_stock: Setting | None = None
    """The best setting of the stock backend."""


def select(evidence: Evidence) -> Selection:
    """Select the best setting, and those that it is compared with."""
    best = choice.best(evidence)
    stock = evidence.plan.stock
    if not best:
        return Selection(stock=stock)
    leader = _leader(evidence, best)
    if not stock:
        return Selection(best=best, leader=leader)

    stock_backend = stock.pipeline.backend
    tuned_stock: Setting | None = best
    if best.pipeline.backend != stock_backend:
        tuned_stock = choice.best(evidence, lambda each: each.pipeline.backend == stock_backend)
    return Selection(
        best=best,
        leader=leader,
        stock=_made_comparable(evidence, stock, best),
        tuned_stock=_made_comparable(evidence, tuned_stock, best),
    )


def _leader(evidence: Evidence, best: Setting) -> Setting | None:
    fastest = choice.contenders(evidence)[0]
    if choice.rate(evidence, fastest) > NOTABLE_LEAD * choice.rate(evidence, best):
        return fastest
    return None


def _made_comparable(evidence: Evidence, setting: Setting | None, best: Setting) -> Setting | None:
    """Move a setting to the best's ceiling, where their ceilings have different sources."""
    if setting and not evidence.comparable(setting.compute, best.compute):
        return setting.but(compute=best.compute)
    return setting
