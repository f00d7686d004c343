"""The files that the stock pipeline should read in place of some shards."""

import csv
from itertools import islice
from pathlib import Path

from loadbench.data.contents import contents
from loadbench.data.manifest import manifest_folder, read_manifest
from loadbench.data.splits import ImageFiles, RecordShards, TarShards
from loadbench.util.errors import LoadbenchError


def originals(data: TarShards | RecordShards, folder: ImageFiles, name: str) -> ImageFiles | None:
    """The source files of shards that `loadbench shard` wrote, with the labels they have now."""
    if not isinstance(out := manifest_folder(data.shards[0].path), Path):
        return None
    split = read_manifest(out).splits[name]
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
    for name, image, label in contents(data):
        (root / name).write_bytes(image)
        samples.append((name, label))
    return ImageFiles.pack(root, data.classes, samples)
