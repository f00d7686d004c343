"""The sampler's order for one pass, and which of its batches the script has yet to get."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any


class Order:
    """Lends the indices of each batch to whatever is loading, and takes back those not delivered.

    The sampler is iterated once, however often the loading starts again.
    """

    def __init__(self, sampler: Iterator[Any]) -> None:
        self._sampler = sampler
        self._waiting: deque[Any] = deque()
        self._lent_count = 0
        self.lent: dict[int, Any] = {}
        """The batches being loaded, numbered from the loading's start as torch numbers its own."""
        self.sampler_error: Exception | None = None
        """What the script's sampler raised, which is no fault of a loading's."""

    def __iter__(self) -> "Order":
        return self

    def __next__(self) -> Any:
        if not self._waiting:
            self._waiting.append(self._draw())
        indices = self._waiting.popleft()
        self.lent[self._lent_count] = indices
        self._lent_count += 1
        return indices

    def draw_ahead(self, batches: int) -> None:
        """Ask the sampler now, as the script's workers would, for it may draw random numbers."""
        with suppress(StopIteration):
            for _ in range(batches):
                self._waiting.append(self._draw())

    def has_more(self) -> bool:
        """Tell whether any batch is left to lend."""
        if not self._waiting:
            self.draw_ahead(1)
        return bool(self._waiting)

    def take_back(self) -> None:
        """Put the batches that were lent and never delivered first in line again."""
        self._waiting.extendleft(reversed(self.lent.values()))
        self.lent.clear()
        self._lent_count = 0

    def _draw(self) -> Any:
        try:
            indices = next(self._sampler)
        except StopIteration:
            raise
        except Exception as error:
            self.sampler_error = error
            raise
        if isinstance(indices, list):
            return indices.copy()  # A sampler may fill the same list again.
        return indices
