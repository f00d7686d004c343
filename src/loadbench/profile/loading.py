"""The arguments of a DataLoader that can be changed while a script runs."""

import sys
from dataclasses import dataclass
from typing import Any

from loadbench.util.own_loaders import is_from_a_backend, is_sped_up

# What DataLoader takes where it is given no `prefetch_factor`.
DEFAULT_PREFETCH = 2


@dataclass(frozen=True)
class Loading:
    """One way to run the script's loader."""

    workers: int
    prefetch_factor: int | None = None
    """None when there are no workers."""
    pin_memory: bool = False
    persistent_workers: bool = False
    speed_up: bool = False
    """The loader is passed through `loadbench.speed_up`."""

    @classmethod
    def of(cls, loader: Any) -> "Loading":
        """Read a DataLoader's own arguments."""
        if is_from_a_backend(loader):
            return cls(workers=loader._feed.asked.workers)
        return cls(
            workers=loader.num_workers,
            prefetch_factor=loader.prefetch_factor,
            pin_memory=bool(loader.pin_memory),
            persistent_workers=bool(loader.persistent_workers),
            speed_up=is_sped_up(loader),
        )

    @property
    def cycle_steps(self) -> int:
        """The number of batches in which every worker delivers once."""
        return max(self.workers, 1)


def has_iterable_dataset(loader: Any) -> bool:
    return isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)
