"""What a backend's open loader must do."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING

from loadbench.backend.request import Options, Request

if TYPE_CHECKING:
    from torch import Tensor

Batch = tuple["Tensor", "Tensor"]
"""Images of shape (N, 3, size, size), with any strides, and int64 labels of shape (N,)."""


class Stream(ABC):
    """The open loader for one request.

    Evaluation yields every sample exactly once across workers and ranks. Training yields
    `request.steps` whole batches on every rank and repeats no sample within an epoch. The same
    request and epoch give the same batches. A batch that the caller keeps is never overwritten.

    Args:
        request: The batches to load. It is kept as `self.request`.

    Example:
        >>> from loadbench.backend import index_batches
        >>> class MyStream(Stream):
        ...     def batches(self, epoch):
        ...         for indices in index_batches(self.request, epoch):
        ...             yield load_images_and_labels(self.request, indices)
        ...
        ...     def close(self):
        ...         pass
    """

    burst_batches: int = 1
    """Batches made side by side, which arrive together. Windows span whole multiples of it."""
    queued_batches: int = 0
    """The most batches that can be ready before they are asked for. Timing starts after them."""
    settling_batches: int = 0
    """Batches before it reaches its steady state, as when it fills a cache. They are not timed."""
    buffered_samples: int = 0
    """Samples that are read ahead of those batches, such as a shuffle buffer's."""
    details: Mapping[str, str] = {}
    """What really runs, for the results: library versions, the decoder."""
    fallback_share: float = 0.0
    """The share of the images so far that its own decoder left to Pillow. The results say so."""
    order_depends_on: Options = {}
    """What decides the order beside the data, seed, batch size and ranks; a resume checks it."""
    code: str = ""
    """The same loader in plain PyTorch, if it can be: imports, a blank line, then code that makes
    `loader` from `data`, a folder or a glob of shards, and from `device`."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.bad_files: dict[str, str] = {}
        """The error of each sample that was skipped, by its name. The caller empties it."""

    @property
    def plain_loop(self) -> bool:
        """Whether users train with it in a plain loop, which copies no batch ahead of its step.

        Trials then do the same. By default that is so for a stream that has `code`.
        """
        return bool(self.code)

    @abstractmethod
    def batches(self, epoch: int) -> Iterator[Batch]:
        """Start an epoch, abandoning any that is under way.

        Args:
            epoch: Its number, which decides the order and the crops.

        Returns:
            This rank's batches. They never end if the request cycles.
        """

    def resume(self, epoch: int, step: int) -> Iterator[Batch]:
        """Start an epoch part-way. By default the skipped batches are loaded and dropped.

        Args:
            epoch: Its number.
            step: How many batches to skip.

        Returns:
            What `batches(epoch)` yields after its first `step` batches.
        """
        return islice(self.batches(epoch), step, None)

    @abstractmethod
    def close(self) -> None:
        """Stop every process and thread. Safe mid-epoch, and safe to repeat."""
