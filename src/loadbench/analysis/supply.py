"""A small model of one pipeline's supply: cost per image, usable cores, serial limit, storage.

    supply(workers) = min(workers × one worker's rate, cores / cost per image, serial, storage)

Supply rises no faster than the worker count, and does not fall below the chord between two
measured counts. Those two facts bound every prediction, so a pipeline that the formula fits badly
gets a wide interval, and the search then measures it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from loadbench.analysis.stats import Estimate
from loadbench.schema.record import Usage

# What the formula misses even where its bounds meet: caches, hyperthreads, oversubscription.
MODEL_ERROR = 0.05


@dataclass(frozen=True)
class Costs:
    cpu_s_per_image: float
    main_thread_s_per_image: float

    @classmethod
    def fit(cls, usages: Sequence[tuple[int, Usage]]) -> "Costs | None":
        """From the worker count and the usage of trials in which no model used the CPU."""
        if not usages:
            return None
        # With no workers the main thread does everything, which says nothing of its serial part.
        serial = [u.main_thread_cpu_s / u.images for workers, u in usages if workers]
        return cls(median(u.cpu_s / u.images for _, u in usages), min(serial, default=0.0))

    @property
    def serial_images_per_s(self) -> float:
        return _inverse(self.main_thread_s_per_image)

    def images_per_s(self, cores: float) -> float:
        """The most that this many cores can supply."""
        return min(cores * _inverse(self.cpu_s_per_image), self.serial_images_per_s)


@dataclass(frozen=True)
class SupplyModel:
    measured: Mapping[int, Estimate]
    costs: Costs | None
    cores: float
    storage_images_per_s: float = math.inf

    def at(self, workers: int) -> Estimate | None:
        return self.measured.get(workers) or self.predict(workers)

    def predict(self, workers: int) -> Estimate | None:
        """From the other worker counts alone. No workers load as fast as one."""
        known = {max(w, 1): e for w, e in sorted(self.measured.items()) if w != workers}
        count = max(workers, 1)
        below = max((w for w in known if w <= count), default=None)
        above = min((w for w in known if w >= count), default=None)
        limit = min(
            self.costs.images_per_s(min(count, self.cores)) if self.costs else math.inf,
            self.storage_images_per_s,
        )
        if below is not None and above is not None:
            low, high = known[below].value, known[above].value
            floor = low + (high - low) * (count - below) / max(above - below, 1)
            value = min(low * count / below, max(low, high), limit)
        elif below is not None:
            floor = known[below].value
            value = min(floor * count / below, limit)
        elif above is not None:
            floor = known[above].value * count / above
            value = min(known[above].value, limit)
        else:
            return None
        value = max(value, floor)
        noise = max(known[w].log_error for w in (below, above) if w is not None)
        factor = math.exp(math.hypot(noise, MODEL_ERROR))
        return Estimate(value, floor / factor, value * factor, "predicted")


def _inverse(seconds: float) -> float:
    return 1 / seconds if seconds > 0 else math.inf
