"""The user's own Dataset or DataLoader, in the place of stored data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from loadbench.schema.data import Format


@dataclass(frozen=True)
class Factory:
    """A function of the user's that returns their own Dataset or DataLoader."""

    format: ClassVar[Format] = "factory"
    classes: ClassVar[tuple[str, ...]] = ()
    reference: str
    samples: int
    """0 where the dataset has no length."""
    image_shape: tuple[int, ...] = ()
    """Of an image in the first batch, if that has any."""
    uint8: bool = False

    @property
    def image_size(self) -> int | None:
        """The side of a square with as many pixels."""
        return round(math.prod(sorted(self.image_shape)[1:]) ** 0.5) if self.image_shape else None

    def __len__(self) -> int:
        return self.samples

    def files(self) -> Iterator[str]:
        return iter(())
