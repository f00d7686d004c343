"""Read any samples of a folder, of tar shards or of TFRecords, by their numbers."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from loadbench.backend import ImageFiles, LoadbenchError, RecordShards, Shard, Split, TarShards
from loadbench.backend.internal import (
    Url,
    index_path,
    label_of,
    parse_record,
    side_by_side,
    tar_spans,
)
from loadbench_backends.turbo.engine import Image, Span

# Neighbours with no more than this between them are fetched in one read. It covers tar headers.
MAX_GAP_BYTES = 8192

Sample = tuple[Image, int]
ReadSpans = Callable[[Sequence[Span]], list[bytes]]


class Source(ABC):
    def __init__(self, read_spans: ReadSpans) -> None:
        self._read_spans = read_spans

    @abstractmethod
    def read(self, indices: Sequence[int]) -> list[Sample]: ...

    @abstractmethod
    def name(self, index: int) -> str: ...

    def _fetch(self, spans: Sequence[Span]) -> list[bytes]:
        try:
            return self._read_spans(spans)
        except OSError as error:
            raise LoadbenchError(
                f"cannot read {os.fsdecode(error.filename or 'the data')}: {error.strerror}."
            ) from error


def open_source(data: Split, read_spans: ReadSpans) -> Source:
    if isinstance(data, ImageFiles):
        return _Files(data, read_spans)
    return _Tars(data, read_spans) if isinstance(data, TarShards) else _Records(data, read_spans)


class _Files(Source):
    def __init__(self, data: ImageFiles, read_spans: ReadSpans) -> None:
        super().__init__(read_spans)
        self._data = data

    def read(self, indices: Sequence[int]) -> list[Sample]:
        contents = self._fetch([(os.fsencode(self._data.path(index)), 0, -1) for index in indices])
        return list(zip(contents, self._data.labels[list(indices)].tolist(), strict=True))

    def name(self, index: int) -> str:
        return self._data.path(index)


class _Shards(Source):
    """A table has a row for each sample: its offset and size, then what `_parse` needs."""

    def __init__(self, shards: Sequence[Shard], read_spans: ReadSpans) -> None:
        self._paths = [os.fsencode(str(shard.path)) for shard in shards]
        urls = {
            name: shard.path
            for name, shard in zip(self._paths, shards, strict=True)
            if isinstance(shard.path, Url)
        }

        def request(spans: Sequence[Span]) -> list[bytes]:
            return [urls[name].read(offset, size) for name, offset, size in spans]

        def table(shard: Shard) -> NDArray[np.int64]:
            return np.array(self._rows(shard), np.int64)

        super().__init__(request if urls else read_spans)
        self._table = np.concatenate(side_by_side(table, shards) if urls else [*map(table, shards)])
        self._starts = np.cumsum([0, *(shard.samples for shard in shards)])

    @abstractmethod
    def _rows(self, shard: Shard) -> list[list[int]]: ...

    @abstractmethod
    def _parse(self, content: memoryview, row: Sequence[int]) -> Sample: ...

    def read(self, indices: Sequence[int]) -> list[Sample]:
        rows = self._table[list(indices)].tolist()
        spans: list[Span] = []
        places = []
        for shard, (offset, size, *_) in zip(self._shards_of(indices), rows, strict=True):
            path, start, length = spans[-1] if spans else (b"", 0, 0)
            if path == self._paths[shard] and 0 <= offset - start - length <= MAX_GAP_BYTES:
                spans[-1] = (path, start, offset + size - start)
            else:
                spans.append((self._paths[shard], offset, size))
            places.append((len(spans) - 1, offset - spans[-1][1]))
        contents, samples = self._fetch(spans), []
        for index, (span, at), row in zip(indices, places, rows, strict=True):
            content = memoryview(contents[span])[at : at + row[1]]
            try:
                if len(content) < row[1]:
                    raise ValueError("the shard ends early")
                samples.append(self._parse(content, row))
            except (ValueError, KeyError, TypeError) as error:
                raise LoadbenchError(
                    f"{self.name(index)} is damaged: {error}. Copy the shard again."
                ) from None
        return samples

    def name(self, index: int) -> str:
        (shard,) = self._shards_of([index])
        return f"sample {index - self._starts[shard]} of {os.fsdecode(self._paths[shard])}"

    def _shards_of(self, indices: Sequence[int]) -> list[int]:
        return list((np.searchsorted(self._starts, indices, side="right") - 1).tolist())


class _Tars(_Shards):
    def __init__(self, data: TarShards, read_spans: ReadSpans) -> None:
        self._data = data
        super().__init__(data.shards, read_spans)

    def _rows(self, shard: Shard) -> list[list[int]]:
        data, rows = self._data, []
        for number, fields in enumerate(tar_spans(data, shard)):
            image = next((fields[key] for key in data.image_keys if key in fields), None)
            if not image or not (label := fields.get(data.label_key)):
                raise LoadbenchError(
                    f"sample {number} of {shard.path} lacks its image or its .{data.label_key}. "
                    "Write the shard again."
                )
            start, end = min(image[0], label[0]), max(sum(image), sum(label))
            rows.append(
                [start, end - start, image[0] - start, image[1], label[0] - start, label[1]]
            )
        return rows

    def _parse(self, content: memoryview, row: Sequence[int]) -> Sample:
        _, _, image_at, image_size, label_at, label_size = row
        label = label_of(bytes(content[label_at : label_at + label_size]), self._data.label_field)
        return content[image_at : image_at + image_size], label


class _Records(_Shards):
    def __init__(self, data: RecordShards, read_spans: ReadSpans) -> None:
        self._data = data
        super().__init__(data.shards, read_spans)

    def _rows(self, shard: Shard) -> list[list[int]]:
        lines = index_path(self._data, shard).read_bytes().splitlines()
        return [[int(word) for word in line.split()] for line in lines]

    def _parse(self, content: memoryview, row: Sequence[int]) -> Sample:
        record = parse_record(content)
        image, label = record[self._data.image_key], record[self._data.label_key]
        if not isinstance(image, bytes) or not isinstance(label, int):
            raise TypeError("its image or label has another type")
        return image, label - self._data.first_label
