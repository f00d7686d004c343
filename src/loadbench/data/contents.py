"""Read the images of any split, without a backend."""

from collections.abc import Iterator
from pathlib import Path

from loadbench.data.records import examples
from loadbench.data.splits import ImageFiles, RecordShards, Split, TarShards
from loadbench.data.tars import label_of, tar_samples
from loadbench.remote.url import Location
from loadbench.util.errors import LoadbenchError


def contents(data: Split) -> Iterator[tuple[str, bytes, int]]:
    """Each sample's name, encoded image and label, in stored order."""
    if isinstance(data, ImageFiles):
        for index, path in enumerate(data.files()):
            yield data.name(index), Path(path).read_bytes(), int(data.labels[index])
        return
    for shard in data.shards:
        try:
            for number, (image, label) in enumerate(_samples(data, shard.path)):
                yield f"sample {number} of {shard.path.name}", image, label
        except (KeyError, ValueError, TypeError):
            raise LoadbenchError(
                f"a sample of {shard.path} lacks its image or label. Write it again."
            ) from None


def _samples(data: TarShards | RecordShards, path: Location) -> Iterator[tuple[bytes, int]]:
    if isinstance(data, RecordShards):
        for record in examples(path):
            image, label = record[data.image_key], record[data.label_key]
            if not isinstance(image, bytes) or not isinstance(label, int):
                raise TypeError
            yield image, label - data.first_label
        return
    for sample in tar_samples(path, contents="all"):
        key = next((key for key in data.image_keys if key in sample.fields), "")
        yield (
            sample.fields[key].content,
            label_of(sample.fields[data.label_key].content, data.label_field),
        )
