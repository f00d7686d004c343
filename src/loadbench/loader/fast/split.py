"""Data that loadbench has indexed, as a dataset with the user's transform."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch.utils.data import Dataset

from loadbench.backend import ImageFiles, Split
from loadbench.backend.contract import SampleReader
from loadbench.data.images import BadImage, decode_image
from loadbench.loader.fast.sources import Item, Source
from loadbench.util.errors import LoadbenchError


@dataclass(eq=False)
class SplitDataset(Dataset[tuple[Any, int]]):
    """Gives each image of a split, transformed, with its label."""

    split: Split
    reader: SampleReader
    transform: Any

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        image, label = self.decoded(index)
        return self.transform(image), label

    def decoded(self, index: int) -> tuple[Image.Image, int]:
        """Decode a sample as every backend does. A bad one raises `OSError`."""
        try:
            ((encoded, label),) = self.reader.read([index])
            return decode_image(bytes(encoded), name=self.reader.name(index)), label
        except (BadImage, LoadbenchError) as cause:
            raise OSError(str(cause)) from None


class SplitSource(Source):
    """A `SplitDataset`. The backend decodes files of every format just as it does."""

    def __init__(self, dataset: SplitDataset) -> None:
        self._dataset = dataset
        self.transform = dataset.transform
        # Python takes each row or record apart.
        self.runs_user_code = not isinstance(dataset.split, ImageFiles)

    def items(self, indices: Sequence[int]) -> list[Item]:
        split = self._dataset.split
        if isinstance(split, ImageFiles):
            return [_file_item(split, index) for index in indices]
        return [self._read_item(index) for index in indices]

    def open(self, file: int | OSError) -> Image.Image:
        if isinstance(file, OSError):
            raise file
        image, _ = self._dataset.decoded(file)
        return image

    def _read_item(self, index: int) -> Item:
        reader = self._dataset.reader
        name = reader.name(index)
        try:
            ((encoded, label),) = reader.read([index])
        except LoadbenchError as error:
            # Its label is not known, so it stays bad even if a second read would work.
            return Item(name, OSError(str(error)), None, (0, 0))
        return Item(name, index, bytes(encoded), (0, label))


def _file_item(files: ImageFiles, index: int) -> Item:
    path = files.path(index)
    return Item(path, index, path, (0, int(files.labels[index])))
