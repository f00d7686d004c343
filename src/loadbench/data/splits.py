"""One split of a dataset, in each of the formats that backends read."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from loadbench.remote.url import Location, Url
from loadbench.schema.data import Format


@dataclass(frozen=True, kw_only=True, eq=False)
class ImageFiles:
    """Image files and their labels.

    Paths are packed into one buffer: a list of a million strings would be copied into every
    forked worker, page by page, as their reference counts change.
    """

    format: ClassVar[Format] = "folder"
    remote: ClassVar[bool] = False
    root: Path
    classes: tuple[str, ...]
    labels: NDArray[np.int32]
    _names: bytes
    _offsets: NDArray[np.int64]

    @classmethod
    def pack(
        cls, root: Path, classes: Sequence[str], samples: Iterable[tuple[str, int]]
    ) -> "ImageFiles":
        """Build from (path relative to `root`, label) pairs."""
        names, offsets, labels = bytearray(), [0], []
        for name, label in samples:
            names += os.fsencode(name)
            offsets.append(len(names))
            labels.append(label)
        return cls(
            root=root,
            classes=tuple(classes),
            labels=np.array(labels, np.int32),
            _names=bytes(names),
            _offsets=np.array(offsets, np.int64),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, index: int) -> str:
        """A sample's path relative to `root`."""
        return os.fsdecode(self._names[self._offsets[index] : self._offsets[index + 1]])

    def path(self, index: int) -> str:
        return os.path.join(self.root, self.name(index))

    def files(self) -> Iterator[str]:
        return map(self.path, range(len(self)))

    def subset(self, indices: Iterable[int]) -> "ImageFiles":
        samples = ((self.name(index), int(self.labels[index])) for index in indices)
        return self.pack(self.root, self.classes, samples)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the names and labels, wherever the root lies."""
        parts = (
            self._names,
            self._offsets.tobytes(),
            self.labels.tobytes(),
            ascii(self.classes).encode(),
        )
        return hashlib.sha256(b"".join(parts)).hexdigest()


@dataclass(frozen=True)
class Shard:
    path: Location
    """A `Url` only for a backend that `streams`."""
    samples: int


@dataclass(frozen=True, kw_only=True)
class _Shards:
    shards: tuple[Shard, ...]
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def remote(self) -> bool:
        return isinstance(self.shards[0].path, Url)

    def files(self) -> Iterator[str]:
        return (str(shard.path) for shard in self.shards)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the shards' names and lengths, wherever they lie."""
        lengths = [(shard.path.name, shard.samples) for shard in self.shards]
        return hashlib.sha256(ascii(lengths).encode()).hexdigest()


@dataclass(frozen=True, kw_only=True)
class TarShards(_Shards):
    """WebDataset tar files."""

    format: ClassVar[Format] = "webdataset"
    image_keys: tuple[str, ...] = ("jpg",)
    """Extensions of the image member, in the files' own letter case; a sample has one of them."""
    label_key: str = "cls"
    label_field: str | None = None
    """The label's key when its member is a JSON object; None when it is a bare decimal."""
    compressed: bool = False

    def index_path(self, shard: Shard) -> Path:
        """A local index of the shard in DALI's format. It is built on first use."""
        from loadbench.data.index import index_path

        return index_path(self, shard)

    def spans(self, shard: Shard) -> list[dict[str, tuple[int, int]]]:
        """For each sample of the shard, the offset and size of each of its fields."""
        from loadbench.data.index import tar_spans

        return tar_spans(self, shard)

    def label_of(self, content: bytes) -> int:
        """The class in the content of a sample's label member."""
        from loadbench.data.tars import label_of

        return label_of(content, self.label_field)


@dataclass(frozen=True, kw_only=True)
class RecordShards(_Shards):
    """TFRecord files of `tf.train.Example`s."""

    format: ClassVar[Format] = "tfds"
    directory: Path | None
    """The folder for `tfds.builder_from_directory`; None when TFDS's metadata is missing."""
    split: str
    image_key: str = "image"
    label_key: str = "label"
    first_label: int = 0
    """The stored value of class 0. Older ImageNet records count from 1."""

    def index_path(self, shard: Shard) -> Path:
        """A local index of the shard in DALI's format. It is built on first use."""
        from loadbench.data.index import index_path

        return index_path(self, shard)

    def parse(self, record: bytes | memoryview) -> tuple[bytes, int]:
        """The encoded image and the class in a framed record."""
        from loadbench.data.records import parse_record

        features = parse_record(record)
        image = features[self.image_key]
        label = features[self.label_key]
        if not isinstance(image, bytes) or not isinstance(label, int):
            raise TypeError("its image or label has another type")
        return image, label - self.first_label


Split = ImageFiles | TarShards | RecordShards
"""Stored data. Only a backend that reads "factory" is given a `Factory` in its place."""
