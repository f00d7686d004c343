"""Confidence intervals from a few noisy trials.

A busy machine slows a trial by some percentage, and not by some number of images a second. So the
work is done on logarithms: a mean is a geometric mean, and a standard deviation of 0.05 is about
5% either way.

Three repeats say little about their own spread. Each setting therefore borrows from the spread of
the other settings that are subject to the same noise (a pooled variance).
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal, NamedTuple, get_args

Basis = Literal["measured", "emulated", "predicted"]
"""Where a figure comes from, the most trustworthy first."""
Samples = Sequence[tuple[int, float]]
"""The round and the value of each repeat of one trial. Trials of one round ran close together."""

# A ratio this small is a tie, however precisely it is known.
TIE = 1.02
# The most degrees of freedom that one setting borrows, so that its own spread still counts.
BORROWED_DF = 6
# With fewer degrees of freedom than this, a measured spread is little better than a guess.
MIN_DF = 2
# A value this many times above or below the median is beyond the usual noise of a shared machine.
OUTLIER_RATIO = 1.25
# Of two values that disagree, neither can be called the odd one.
MIN_VALUES_FOR_OUTLIERS = 3
# A figure whose interval reaches further than this to each side, about ±20%, is no basis for
# action.
USABLE_LOG_ERROR = 0.2
# A wider interval says nothing more, and would overflow.
MAX_LOG_ERROR = 10

# 95% of a normal distribution lies within this many standard deviations of its mean.
_Z_95 = 1.959964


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
        """Make an estimate whose interval reaches `log_error` to each side, on the log scale."""
        factor = math.exp(min(log_error, MAX_LOG_ERROR))
        return cls(value, value / factor, value * factor, basis, trials)

    @property
    def log_error(self) -> float:
        """Half the interval's width on the log scale: 0.05 is about ±5%."""
        return math.log(self.high / self.low) / 2

    @property
    def is_usable(self) -> bool:
        """Whether the interval is narrow enough for the value to be quoted."""
        return self.log_error <= USABLE_LOG_ERROR

    @property
    def is_gain(self) -> bool:
        """For a ratio: whether its whole interval lies above a tie."""
        return self.low > TIE

    @property
    def is_loss(self) -> bool:
        """For a ratio: whether its whole interval lies below a tie."""
        return self.high < 1 / TIE

    def over(self, other: "Estimate") -> "Estimate":
        """Divide by an independent estimate. The relative errors add in quadrature."""
        value = self.value / other.value
        down = math.hypot(math.log(self.value / self.low), math.log(other.high / other.value))
        up = math.hypot(math.log(self.high / self.value), math.log(other.value / other.low))
        basis = weakest(self.basis, other.basis)
        return Estimate(value, value / math.exp(down), value * math.exp(up), basis)


def weakest(*bases: Basis) -> Basis:
    """Return the least trustworthy basis, which is that of a figure made from all of them."""
    return max(bases, key=get_args(Basis).index)


def student_t(df: int) -> float:
    """Return how many standard errors a 95% interval reaches, at `df` degrees of freedom."""
    if df <= 1:
        return 12.706
    if df == 2:
        return 4.303
    # From 3 on, the Cornish-Fisher series is within 0.2% of the tables.
    z = _Z_95
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / df**power for power, term in enumerate(terms, 1))


def outliers(values: Sequence[float]) -> list[float]:
    """List the values that are far from the median. They are to be flagged, and kept."""
    if len(values) < MIN_VALUES_FOR_OUTLIERS:
        return []
    middle = median(values)
    if not middle:
        return []
    return [value for value in values if max(value / middle, middle / value) > OUTLIER_RATIO]


class _Scatter(NamedTuple):
    """A sum of squared distances from the mean, and its degrees of freedom."""

    squares: float
    df: int


class _Variance(NamedTuple):
    """A variance, and the degrees of freedom on which it rests."""

    value: float
    df: int


class Noise:
    """The spread between identical trials, pooled over settings that are equally noisy.

    Args:
        groups: The repeats of each setting.
        assumed: The standard deviation to use until there are enough repeats to measure one.

    Example:
        >>> slow = [(1, 100.0), (2, 104.0), (3, 98.0)]
        >>> fast = [(1, 150.0), (2, 157.0), (3, 146.0)]
        >>> noise = Noise([slow, fast], assumed=0.08)
        >>> noise.paired(fast, noise, slow, "measured").is_gain
        True
    """

    def __init__(self, groups: Iterable[Samples], assumed: float) -> None:
        self._scatter = _total_scatter(groups)
        self._assumed_variance = assumed**2

    @property
    def deviation(self) -> float | None:
        """The pooled standard deviation, as a share of the value. None with too few repeats."""
        if self._scatter.df < MIN_DF:
            return None
        return math.sqrt(self._scatter.squares / self._scatter.df)

    def estimate(self, samples: Samples, basis: Basis) -> Estimate:
        """Estimate one setting's true value. `samples` must be a group, or part of one."""
        pooled = self._variance_without(samples)
        return _mean_with_interval(_logs(samples), pooled, self._assumed_variance, basis)

    def paired(
        self, numerator: Samples, denominator_noise: "Noise", denominator: Samples, basis: Basis
    ) -> Estimate | None:
        """Estimate the ratio of two settings round by round, so that slow drift cancels.

        Args:
            numerator: One of this pool's groups.
            denominator_noise: The other setting's pool, which may be this one.
            denominator: One of that pool's groups.
            basis: Where the samples come from.

        Returns:
            The ratio, or None unless the settings have two rounds in common.
        """
        log_ratios = _log_ratios_by_round(numerator, denominator)
        if len(log_ratios) < 2:
            return None
        if denominator_noise is self:
            first = second = self._variance_without(numerator, denominator)
        else:
            first = self._variance_without(numerator)
            second = denominator_noise._variance_without(denominator)
        # The variance of a difference is the sum of its two terms' variances.
        pooled = _Variance(first.value + second.value, min(first.df, second.df))
        assumed_variance = self._assumed_variance + denominator_noise._assumed_variance
        return _mean_with_interval(log_ratios, pooled, assumed_variance, basis)

    def _variance_without(self, *groups: Samples) -> _Variance:
        """Pool the variance of all groups but these, so that no repeat is counted twice."""
        left_out = _total_scatter(groups)
        df = self._scatter.df - left_out.df
        if df <= 0:
            return _Variance(0.0, 0)
        squares = max(self._scatter.squares - left_out.squares, 0.0)
        return _Variance(squares / df, df)


def _mean_with_interval(
    logs: Sequence[float], pooled: _Variance, assumed_variance: float, basis: Basis
) -> Estimate:
    """Give the geometric mean a t interval, from a blend of its own variance and the pool's."""
    scatter = _scatter(logs)
    borrowed_df = min(pooled.df, BORROWED_DF)
    df = scatter.df + borrowed_df
    variance = 0.0
    if df:
        variance = (scatter.squares + borrowed_df * pooled.value) / df
    if df >= MIN_DF:
        standard_errors = student_t(df)
    else:
        standard_errors = _Z_95
        variance = max(variance, assumed_variance)
    log_error = standard_errors * math.sqrt(variance / len(logs))
    return Estimate.around(math.exp(fmean(logs)), log_error, basis, trials=len(logs))


def _log_ratios_by_round(numerator: Samples, denominator: Samples) -> list[float]:
    denominators = dict(denominator)
    log_ratios = []
    for round_number, value in dict(numerator).items():
        # Trials numbered below 1 belong to no round: they ran whenever the search needed them.
        if round_number > 0 and round_number in denominators:
            log_ratios.append(math.log(value / denominators[round_number]))
    return log_ratios


def _logs(samples: Samples) -> list[float]:
    return [math.log(value) for _, value in samples]


def _scatter(logs: Sequence[float]) -> _Scatter:
    mean = fmean(logs)
    return _Scatter(squares=sum((log - mean) ** 2 for log in logs), df=len(logs) - 1)


def _total_scatter(groups: Iterable[Samples]) -> _Scatter:
    scatters = [_scatter(_logs(group)) for group in groups]
    return _Scatter(
        squares=sum(scatter.squares for scatter in scatters),
        df=sum(scatter.df for scatter in scatters),
    )
