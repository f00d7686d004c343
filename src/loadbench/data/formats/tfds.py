"""TFDS datasets, and bare TFRecord files of `tf.train.Example`s."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import ClassVar

from loadbench.data import records
from loadbench.data.index import read_index
from loadbench.data.listing import list_folder
from loadbench.data.manifest import MANIFEST_FILE, is_lossy, manifest_of, read_manifest
from loadbench.data.protocol import SPLIT_NAMES, DataFormat, Source
from loadbench.data.records import Feature
from loadbench.data.shards import (
    PEEK_SAMPLES,
    Shard,
    ShardedSplit,
    first_shards,
    group_by_split,
    numbered_classes,
    require_length,
    warn_of_foreign_shards,
)
from loadbench.remote.url import Location, Url, sizes
from loadbench.schema.data import Format
from loadbench.util.errors import UsageError

INFO_FILE = "dataset_info.json"
FEATURES_FILE = "features.json"
# From the data folder down: the dataset's name, perhaps a config, and the version.
MAX_LEVELS = 3
# A folder with more subfolders than this holds classes, not datasets, and is not searched.
MAX_BRANCHES = 64

_RECORD_NAME = re.compile(r".*\.tfrec(ords?)?(-\d+-of-\d+)?|[^.]*-\d+-of-\d+", re.IGNORECASE)
_ONE_BASED_KEY = "image/class/label"
_IMAGE_KEYS = ("image", "image/encoded", "img", "jpg")
_LABEL_KEYS = ("label", _ONE_BASED_KEY, "class", "target")


@dataclass(frozen=True, kw_only=True)
class RecordShards(ShardedSplit):
    """TFRecord files of `tf.train.Example`s.

    Example:
        offset, size = map(int, data.read_index(shard).splitlines()[0].split())
        image, label = data.parse(shard.path.read_bytes()[offset : offset + size])
    """

    format: ClassVar[Format] = "tfds"
    directory: Path | None
    """The folder for `tfds.builder_from_directory`; None when TFDS's metadata is missing."""
    split: str
    image_key: str = "image"
    label_key: str = "label"
    first_label: int = 0
    """The stored value of class 0. Older ImageNet records count from 1."""

    def read_index(self, shard: Shard) -> bytes:
        index = _index(shard.path)
        require_length(shard, index.count(b"\n"))
        return index

    def parse(self, record: bytes | memoryview) -> tuple[bytes, int]:
        """Get the encoded image and the label from a framed record."""
        return self._image_and_label(records.parse_record(record))

    def _read_shard(self, path: Location) -> Iterator[tuple[bytes, int]]:
        return map(self._image_and_label, records.examples(path))

    def _image_and_label(self, features: Mapping[str, Feature]) -> tuple[bytes, int]:
        image = features[self.image_key]
        label = features[self.label_key]
        if not isinstance(image, bytes) or not isinstance(label, int):
            raise TypeError("its image or label has another type")
        return image, label - self.first_label


class TfdsFormat(DataFormat):
    """Finds a TFDS dataset from any level above it, and detects the records' features."""

    description = "TFRecords"
    metadata_names = (INFO_FILE,)

    def is_shard_name(self, name: str) -> bool:
        return bool(_RECORD_NAME.fullmatch(name))

    def find_in_folder(self, folder: Location) -> list[Source]:
        version_folder = _search_version_folder(folder) or _manifest_version_folder(folder)
        if version_folder is None:
            return []
        splits = _read_info(version_folder)
        if splits is None:
            return []
        directory = self._builder_directory(version_folder)
        return [
            Source(
                split=SPLIT_NAMES.get(split, split),
                format=RecordShards.format,
                path=version_folder,
                load=partial(self._load, list(lengths), lengths, directory, split),
                shard_paths=tuple(lengths),
                samples=sum(lengths.values()),
                lossy=is_lossy(next(iter(lengths))),
            )
            for split, lengths in splits.items()
            if any(lengths.values())
        ]

    def find_in_shards(self, shards: Sequence[Location]) -> list[Source]:
        return [
            Source(
                split=split,
                format=RecordShards.format,
                path=paths[0].parent,
                load=partial(self._load, paths, {}, None, split),
                shard_paths=tuple(paths),
            )
            for split, paths in group_by_split(shards, self.notify).items()
        ]

    def _builder_directory(self, folder: Location) -> Path | None:
        """Return the folder if tensorflow-datasets can open it: it must be local and complete."""
        if not (folder / FEATURES_FILE).is_file():
            self.notify(
                f"{folder} has no {FEATURES_FILE}, so tf.data reads its records without TFDS."
            )
            return None
        if isinstance(folder, Url):
            return None
        return folder

    def _load(
        self,
        paths: Sequence[Location],
        lengths: Mapping[Location, int],
        directory: Path | None,
        split: str,
        limit: int | None,
    ) -> RecordShards:
        shards = _count_shards(paths, lengths, limit)
        path = shards[0].path
        examples = list(islice(records.examples(path), PEEK_SAMPLES))
        image_key, label_key = self._detect_keys(path, examples)
        values = [example.get(label_key) for example in examples]
        stored_labels = [value for value in values if isinstance(value, int)]
        first_label = self._first_label(path, label_key, stored_labels)
        if min(stored_labels) < 0:
            raise UsageError(
                f"the {split} split in {path.parent} has no labels. Use another split."
            )
        if manifest := manifest_of(path):
            classes = manifest.classes
        else:
            warn_of_foreign_shards(stored_labels, path, self.notify)
            classes = _read_class_names(path.parent / f"{label_key}.labels.txt")
        return RecordShards(
            shards=shards,
            classes=classes or numbered_classes(label - first_label for label in stored_labels),
            directory=directory,
            split=split,
            image_key=image_key,
            label_key=label_key,
            first_label=first_label,
        )

    def _detect_keys(
        self, path: Location, examples: Sequence[Mapping[str, Feature]]
    ) -> tuple[str, str]:
        """Find the names of the image and label features."""
        features = examples[0] if examples else {}

        def detect(role: str, given: str | None, usual: Sequence[str], kind: type) -> str:
            candidates = usual
            if given:
                candidates = [given]
            for key in candidates:
                if isinstance(features.get(key), kind):
                    return key
            raise UsageError(
                f"{path} has no {role} feature that loadbench recognises. Its features are "
                f"{', '.join(sorted(features))}. Name the {role}'s with --{role}-key."
            )

        image_key = detect("image", self.fields.image, _IMAGE_KEYS, bytes)
        label_key = detect("label", self.fields.label, _LABEL_KEYS, int)
        return image_key, label_key

    def _first_label(self, path: Location, label_key: str, stored_labels: Sequence[int]) -> int:
        """Decide by convention, not by what the first records show, so that all splits agree."""
        if label_key != _ONE_BASED_KEY or self.fields.label:
            return 0
        fix = f"To take them as they are stored, give --label-key {_ONE_BASED_KEY}."
        if min(stored_labels) == 0:
            raise UsageError(f"{path} has the label 0, where such records count from 1. {fix}")
        self.notify(f"Labels are taken to count from 1, as in older ImageNet records. {fix}")
        return 1


def _index(shard: Location) -> bytes:
    return read_index(shard, records.build_index)


def _count_shards(
    paths: Sequence[Location], lengths: Mapping[Location, int], limit: int | None
) -> tuple[Shard, ...]:
    """Take shards up to the limit, counting the records of those that the metadata lacks."""

    def count_samples(path: Location) -> int:
        if path in lengths:
            return lengths[path]
        return _index(path).count(b"\n")

    sizes(path for path in paths if isinstance(path, Url))  # A server's refusal says why.
    missing = [path for path in paths if not path.is_file()]
    if missing:
        raise UsageError(f"the shard {missing[0]} is missing. Copy or prepare the dataset again.")
    shards = first_shards(paths, count_samples, limit)
    if not shards:
        raise UsageError(f"{paths[0]} holds no records. Give TFRecords of labelled images.")
    return shards


def _search_version_folder(root: Location) -> Location | None:
    """Find the folder with TFDS's metadata, at or below `root`. Of several versions, the latest."""
    level = [root]
    for _ in range(MAX_LEVELS):
        if any(map(_has_info, level)):
            break
        next_level = []
        for folder in level:
            next_level += _searched_subfolders(folder)
        level = next_level
    versions = [folder for folder in level if _has_info(folder) and "incomplete" not in folder.name]
    datasets = {str(folder.parent) for folder in versions}
    if len(datasets) > 1:
        names = sorted(dataset.removeprefix(str(root)).lstrip("/") for dataset in datasets)
        raise UsageError(
            f"{root} holds several TFDS datasets: {', '.join(names)}. Give the path of one."
        )
    return max(versions, key=_version_numbers, default=None)


def _has_info(folder: Location) -> bool:
    return (folder / INFO_FILE).is_file()


def _version_numbers(folder: Location) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", folder.name)]


def _searched_subfolders(folder: Location) -> list[Location]:
    if folder.name.lower() in SPLIT_NAMES or folder.name == "downloads":
        return []
    names = list_folder(folder).folders
    if len(names) > MAX_BRANCHES:
        return []
    return [folder / name for name in names]


def _manifest_version_folder(folder: Location) -> Location | None:
    """Find our own TFDS folder through the manifest, on a server that lists nothing."""
    if not isinstance(folder, Url) or not (folder / MANIFEST_FILE).is_file():
        return None
    for name in read_manifest(folder).files:
        file = folder / name
        if name.endswith(INFO_FILE) and file.is_file():
            return file.parent
    return None


def _read_info(folder: Location) -> dict[str, dict[Location, int]] | None:
    """Read each split's shards and their lengths. None if the file is some other tool's."""
    splits = {}
    try:
        info = json.loads((folder / INFO_FILE).read_bytes())
        if "name" not in info:
            return None
        for split in info["splits"]:
            stem = f"{info['name']}-{split['name']}.tfrecord"
            lengths = split["shardLengths"]
            splits[split["name"]] = {
                folder / f"{stem}-{number:05}-of-{len(lengths):05}": int(length)
                for number, length in enumerate(lengths)
            }
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{folder / INFO_FILE} does not list the dataset's splits and shard lengths. "
            "Prepare the dataset again, or give its TFRecord files themselves."
        ) from None
    file_format = info.get("fileFormat", "tfrecord")
    if file_format != "tfrecord":
        raise UsageError(
            f"{folder} is a TFDS dataset stored as {file_format}, and loadbench reads TFRecords. "
            "Prepare it again with file_format='tfrecord'."
        )
    return splits


def _read_class_names(path: Location) -> tuple[str, ...]:
    if not path.is_file():
        return ()
    lines = path.read_bytes().decode(errors="replace").split("\n")
    return tuple(line.strip() for line in lines if line.strip())
