"""The conditions that a run measured around itself, and how those of two runs differ."""

import math
from dataclasses import dataclass
from statistics import median

from loadbench.analysis.spoilt import counted
from loadbench.schema.results import Results
from loadbench.schema.trial import Pipeline

# Measured quantities differ a little between any two runs. These are the least that count.
NOTABLE_RATIO = 1.5
NOTABLE_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Surroundings:
    """The conditions under which a run's typical trial ran."""

    throttled_share: float
    """The share of the time for which a CPU quota held it back."""
    other_load_share: float
    """The share of the CPUs that other programs used."""
    storage_bytes_per_s: float | None
    """The speed of random reads. None if it was not probed, or the trials read from RAM."""
    details: dict[Pipeline, dict[str, str]]
    """What each backend said of itself, such as which decoder it used."""


@dataclass(frozen=True, order=True)
class DetailChange:
    """Something that a backend said of itself, and that differs between runs A and B."""

    name: str
    a: str
    b: str


def surroundings(results: Results) -> Surroundings:
    """Sum up the conditions of a run's trials."""
    throttled_shares = []
    other_load_shares = []
    details: dict[Pipeline, dict[str, str]] = {}
    for record in counted(results).records:
        if not record.measurement:
            continue
        details.setdefault(record.trial.setting.pipeline, {}).update(record.measurement.details)
        if usage := record.measurement.usage:
            throttled_shares.append((usage.throttled_s or 0) / usage.seconds)
            other_cores = (usage.other_cpu_s or 0) / usage.seconds
            other_load_shares.append(other_cores / results.machine.cpus)
    storage_bytes_per_s = None
    if results.storage and results.plan.job.cache != "warm":
        storage_bytes_per_s = results.storage.random_bytes_per_s
    return Surroundings(
        throttled_share=median(throttled_shares or [0.0]),
        other_load_share=median(other_load_shares or [0.0]),
        storage_bytes_per_s=storage_bytes_per_s,
        details=details,
    )


def shares_differ(a: float, b: float) -> bool:
    """Tell whether two measured shares differ by more than runs usually do."""
    return abs(a - b) > NOTABLE_SHARE


def speeds_differ(a: float, b: float) -> bool:
    """Tell whether two measured speeds differ by more than runs usually do."""
    return abs(math.log(a / b)) > math.log(NOTABLE_RATIO)


def detail_changes(a: Surroundings, b: Surroundings) -> list[DetailChange]:
    """List the details that one pipeline gave in both runs, with different values."""
    changes = set()
    for pipeline, details_a in a.details.items():
        details_b = b.details.get(pipeline, {})
        for name, value in details_a.items():
            if name in details_b and details_b[name] != value:
                changes.add(DetailChange(name, value, details_b[name]))
    return sorted(changes)
