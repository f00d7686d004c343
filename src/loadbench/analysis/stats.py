"""Intervals from a few noisy processes.

Noise here is multiplicative, so the work is on logarithms. Three repeats say little about their
own spread, so each setting borrows from the others that were measured in the same regime.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

Basis = Literal["measured", "emulated", "predicted"]
Samples = Sequence[tuple[int, float]]
"""A round and a value for each trial."""

# A difference this small is a tie, however precisely it is known.
TIE = 1.02
# The most degrees of freedom that one setting borrows, so that its own spread still counts.
BORROWED_DF = 6
OUTLIER_RATIO = 1.25

_Z = 1.959964


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    value: float
    low: float
    high: float
    basis: Basis = "measured"
    trials: int = 0

    @classmethod
    def around(cls, value: float, log_error: float, basis: Basis, trials: int = 0) -> "Estimate":
        factor = math.exp(min(log_error, 10))
        return cls(value, value / factor, value * factor, basis, trials)

    @property
    def log_error(self) -> float:
        return math.log(self.high / self.low) / 2

    @property
    def is_gain(self) -> bool:
        """For a ratio: whether its interval excludes a tie, on the high side."""
        return self.low > TIE

    def over(self, other: "Estimate") -> "Estimate":
        """The ratio of two independent estimates."""
        value = self.value / other.value
        down = math.hypot(math.log(self.value / self.low), math.log(other.high / other.value))
        up = math.hypot(math.log(self.high / self.value), math.log(other.value / other.low))
        basis = weakest(self.basis, other.basis)
        return Estimate(value, value / math.exp(down), value * math.exp(up), basis)


def weakest(*bases: Basis) -> Basis:
    return max(bases, key=("measured", "emulated", "predicted").index)


def student_t(df: int) -> float:
    """The two-sided 95% point. From 3 on, a series that is within 0.2% of it."""
    if df < 3:
        return 12.706 if df < 2 else 4.303
    z = _Z
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / df**power for power, term in enumerate(terms, 1))


class Noise:
    """The spread between identical trials, pooled over the settings of one regime."""

    def __init__(self, groups: Iterable[Samples], assumed: float) -> None:
        """`assumed` is the standard deviation to use until there are repeats to measure it."""
        scatters = [_scatter(_logs(group)) for group in groups]
        self._squares, self.df = sum(s for s, _ in scatters), sum(df for _, df in scatters)
        self._assumed = assumed

    @property
    def deviation(self) -> float | None:
        return math.sqrt(self._squares / self.df) if self.df >= 2 else None

    def estimate(self, samples: Samples, basis: Basis) -> Estimate:
        """`samples` must be one of the groups."""
        return _interval(_logs(samples), *self._without(samples), self._assumed**2, basis)

    def paired(
        self, ours: Samples, other: "Noise", theirs: Samples, basis: Basis
    ) -> Estimate | None:
        """The ratio of two settings, round by round, so that slow drift cancels."""
        a, b = dict(ours), dict(theirs)
        differences = [math.log(a[n] / b[n]) for n in a if n > 0 and n in b]
        if len(differences) < 2:
            return None
        if other is self:
            pools = [self._without(ours, theirs)] * 2
        else:
            pools = [self._without(ours), other._without(theirs)]
        variance, df = sum(v for v, _ in pools), min(df for _, df in pools)
        return _interval(differences, variance, df, self._assumed**2 + other._assumed**2, basis)

    def _without(self, *groups: Samples) -> tuple[float, int]:
        """The variance that the other groups show, and its degrees of freedom."""
        own = [_scatter(_logs(group)) for group in groups]
        df = self.df - sum(df for _, df in own)
        squares = max(self._squares - sum(s for s, _ in own), 0.0)
        return (squares / df, df) if df > 0 else (0.0, 0)


def outliers(values: Sequence[float]) -> list[float]:
    """Values far from the median of three or more. They are flagged, and kept."""
    middle = median(values) if len(values) >= 3 else None
    return [v for v in values if middle and max(v / middle, middle / v) > OUTLIER_RATIO]


def _interval(
    logs: Sequence[float], pooled: float, pooled_df: int, assumed: float, basis: Basis
) -> Estimate:
    squares, own_df = _scatter(logs)
    borrowed = min(pooled_df, BORROWED_DF)
    df = own_df + borrowed
    variance = (squares + borrowed * pooled) / df if df else 0.0
    point, variance = (student_t(df), variance) if df >= 2 else (_Z, max(variance, assumed))
    error = point * math.sqrt(variance / len(logs))
    return Estimate.around(math.exp(fmean(logs)), error, basis, len(logs))


def _logs(samples: Samples) -> list[float]:
    return [math.log(value) for _, value in samples]


def _scatter(logs: Sequence[float]) -> tuple[float, int]:
    mean = fmean(logs)
    return sum((each - mean) ** 2 for each in logs), len(logs) - 1
