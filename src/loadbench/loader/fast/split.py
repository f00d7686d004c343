"""Data that loadbench has indexed, as a dataset with the user's transform."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from PIL import Image
from torch.utils.data import Dataset

from loadbench.backend import DatasetRows, ImageFiles
from loadbench.data.images import BadImage, decode_image
from loadbench.loader.fast.sources import Item, Source
from loadbench.util.errors import LoadbenchError


class SplitDataset(Dataset[tuple[Any, int]]):
    """Gives each image of a split, transformed, with its label."""

    def __init__(self, split: ImageFiles | DatasetRows, transform: Any) -> None:
        self.split = split
        self.transform = transform

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(self.image(index)), int(self.split.labels[index])

    def image(self, index: int) -> Image.Image:
        """Decode a sample's image as every backend does. A bad one raises `OSError`."""
        try:
            return decode_image(self.split.read(index), name=self.split.path(index))
        except (BadImage, LoadbenchError) as cause:
            raise OSError(str(cause)) from None


class SplitSource(Source):
    """A `SplitDataset`. The backend decodes files of every format just as it does."""

    def __init__(self, dataset: SplitDataset) -> None:
        self._dataset = dataset
        self._split = dataset.split
        self.transform = dataset.transform
        self.runs_user_code = isinstance(dataset.split, DatasetRows)  # Python reads each row.

    def items(self, indices: Sequence[int]) -> list[Item]:
        return [self._item(index) for index in indices]

    def open(self, file: int) -> Image.Image:
        return self._dataset.image(file)

    def _item(self, index: int) -> Item:
        path = self._split.path(index)
        item = Item(path, index, None, (0, int(self._split.labels[index])))
        if isinstance(self._split, ImageFiles):
            item.jpeg = path
        else:
            with suppress(LoadbenchError):  # `open` will say what is wrong with it.
                item.jpeg = self._split.read(index)
        return item
