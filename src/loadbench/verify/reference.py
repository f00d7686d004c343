"""The files that the stock pipeline should read in place of some shards."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from loadbench.data.manifest import manifest_folder, read_manifest
from loadbench.data.records import examples
from loadbench.data.splits import ImageFiles, RecordShards, TarShards
from loadbench.data.tars import label_of, tar_samples
from loadbench.errors import LoadbenchError


def originals(data: TarShards | RecordShards, folder: ImageFiles) -> ImageFiles | None:
    """The source files of shards that `loadbench shard` wrote, with the labels they have now."""
    if not (out := manifest_folder(data.shards[0].path)):
        return None
    splits = read_manifest(out).splits
    split = splits.get("train") or next(iter(splits.values()))
    with (out / split.sources).open(encoding="utf-8", errors="surrogateescape", newline="") as file:
        names = [row["path"].removeprefix("./") for row in islice(csv.DictReader(file), len(data))]
    wanted = set(names)
    found = [index for index in range(len(folder)) if folder.name(index) in wanted]
    if len(found) < len(names):
        gone = (wanted - set(map(folder.name, found))).pop()
        raise LoadbenchError(
            f"{out} was made from {gone}, which {folder.root} lacks. Give the shards' own source."
        )
    return folder.subset(found)


def unpacked(data: TarShards | RecordShards, root: Path) -> ImageFiles:
    """The shards' own bytes, as files."""
    root.mkdir()
    samples = []
    for name, image, label in _contents(data):
        (root / name).write_bytes(image)
        samples.append((name, label))
    return ImageFiles.pack(root, data.classes, samples)


def _contents(data: TarShards | RecordShards) -> Iterator[tuple[str, bytes, int]]:
    for shard in data.shards:
        try:
            for number, (image, label) in enumerate(_samples(data, shard.path)):
                yield f"sample {number} of {shard.path.name}", image, label
        except (KeyError, ValueError, TypeError):
            raise LoadbenchError(
                f"a sample of {shard.path} lacks its image or label. Write it again."
            ) from None


def _samples(data: TarShards | RecordShards, path: Path) -> Iterator[tuple[bytes, int]]:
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
