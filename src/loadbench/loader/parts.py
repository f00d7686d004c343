"""The dataset and the samplers that programs expect to find on a DataLoader.

The backend decides the order and makes whole batches, so these deal in steps, not in samples. A
plain DataLoader that is built from them, as accelerate's `skip_first_batches` builds one, yields
the loader's own batches at the loader's own speed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, DistributedSampler

from loadbench.loader.epochs import Epochs
from loadbench.util.errors import UsageError

BY_INDEX = (
    "this loader reads whole batches in an order of its own, and has no samples by index. Loop "
    "over the loader, or give a DataLoader of your own to loadbench.speed_up."
)


@dataclass(frozen=True)
class Step:
    """One of this rank's batches."""

    epoch: int
    number: int


class Samples(Dataset[Any]):
    """`loader.dataset`: the whole split, over all ranks."""

    def __init__(self, epochs: Epochs) -> None:
        self.epochs = epochs
        self._batches: Iterator[Any] = iter(())
        self._expected: Step | None = None

    @property
    def classes(self) -> list[str]:
        return list(self.epochs.feed.asked.data.classes)

    @property
    def class_to_idx(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.classes)}

    @property
    def transform(self) -> Any:
        """What `create_loader` was given. Another that is set here holds from the next pass."""
        recipe = self.epochs.feed.recipe
        if recipe is None:
            return None
        return recipe.transform

    @transform.setter
    def transform(self, transform: Any) -> None:
        recipe = self.epochs.feed.recipe
        if recipe is None:
            raise UsageError(
                "this loader runs a recipe of its backend's. To change the transform later, give "
                "create_loader a transform to begin with."
            )
        recipe.transform = transform

    def __len__(self) -> int:
        return len(self.epochs.feed.asked.data)

    def __getitem__(self, index: int) -> Any:
        raise UsageError(BY_INDEX)

    def __getitems__(self, step: Step) -> Any:
        """Return a finished batch. Steps that come in order share one pass."""
        if not isinstance(step, Step):
            raise UsageError(BY_INDEX)
        if step != self._expected:
            self.epochs.seek(step.epoch, step.number)
            self._batches = self.epochs.run()
        self._expected = None
        batch = next(self._batches)
        self._expected = Step(step.epoch, step.number + 1)
        return batch

    def end_pass(self) -> None:
        """Let go of the pass that `__getitems__` began."""
        self._batches = iter(())
        self._expected = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Samples, (self.epochs,)


class RankSampler(DistributedSampler[int]):
    """`loader.sampler`. Its class tells frameworks that each rank already has its own share."""

    def __init__(self, dataset: Samples) -> None:
        self.dataset = dataset
        self._epochs = dataset.epochs
        request = dataset.epochs.feed.asked
        self.seed = request.seed
        self.shuffle = request.train
        self.drop_last = request.train

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self._epochs.feed.request.rank

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._epochs.feed.request.world_size

    def set_epoch(self, epoch: int) -> None:
        self._epochs.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._epochs.feed.request.own_range)

    def __iter__(self) -> Iterator[int]:
        raise UsageError(BY_INDEX)


class Steps:
    """`loader.batch_sampler`: the steps of this rank's next epoch."""

    def __init__(self, dataset: Samples, sampler: RankSampler) -> None:
        self.sampler = sampler
        self._dataset = dataset

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __len__(self) -> int:
        return self._dataset.epochs.feed.steps

    def __iter__(self) -> Iterator[Step]:
        epoch = self._dataset.epochs.upcoming
        try:
            for number in range(len(self)):
                yield Step(epoch, number)
        finally:
            self._dataset.end_pass()


def already_collated(batch: Any) -> Any:
    """`loader.collate_fn`."""
    return batch
