"""Recognise TFDS datasets and bare TFRecord files."""

import json
import re
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from loadbench.data.index import count_records
from loadbench.data.manifest import manifest_above
from loadbench.data.records import examples
from loadbench.data.scan import list_folder
from loadbench.data.source import (
    SPLIT_NAMES,
    Notify,
    Source,
    group_by_split,
    leading,
    numbered_classes,
)
from loadbench.data.splits import RecordShards
from loadbench.data.webdataset import PEEK_SAMPLES, Fields, warn_of_foreign
from loadbench.remote.url import Location, Url, sizes
from loadbench.util.errors import UsageError

INFO_FILE = "dataset_info.json"
# From the data folder down: the dataset's name, perhaps a config, and the version.
MAX_LEVELS = 3
# A folder with more subfolders than this holds classes, not datasets, and is not searched.
MAX_BRANCHES = 64

_RECORD_NAME = re.compile(r".*\.tfrec(ords?)?(-\d+-of-\d+)?|[^.]*-\d+-of-\d+", re.IGNORECASE)
_IMAGE_KEYS = ("image", "image/encoded", "img", "jpg")
_LABEL_KEYS = ("label", "image/class/label", "class", "target")


def is_record_name(name: str) -> bool:
    return bool(_RECORD_NAME.fullmatch(name))


def find_version_folder(path: Location) -> Location | None:
    """The folder with TFDS's metadata, at or below `path`. Of several versions, the latest."""
    level = [path]
    for _ in range(MAX_LEVELS):
        if any((folder / INFO_FILE).is_file() for folder in level):
            break
        level = [folder / name for folder in level for name in _subfolders(folder)]
    found = [f for f in level if (f / INFO_FILE).is_file() and "incomplete" not in f.name]
    if len({folder.parent for folder in found}) > 1:
        names = ", ".join(
            sorted({str(folder.parent)[len(str(path)) :].lstrip("/") for folder in found})
        )
        raise UsageError(f"{path} holds several TFDS datasets: {names}. Give the path of one.")
    return max(found, key=lambda f: [int(n) for n in re.findall(r"\d+", f.name)], default=None)


def _subfolders(folder: Location) -> list[str]:
    if folder.name.lower() in SPLIT_NAMES or folder.name == "downloads":
        return []
    names = list_folder(folder).folders
    return names if len(names) <= MAX_BRANCHES else []


def find_tfds(folder: Location, fields: Fields, notify: Notify) -> list[Source]:
    """The splits in a version folder. Empty if its metadata is some other tool's."""
    try:
        info = json.loads((folder / INFO_FILE).read_bytes())
        if "name" not in info:
            return []
        lengths = {s["name"]: [int(n) for n in s["shardLengths"]] for s in info["splits"]}
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{folder / INFO_FILE} does not list the dataset's splits and shard lengths. "
            "Prepare the dataset again, or give its TFRecord files themselves."
        ) from None
    if (kind := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise UsageError(
            f"{folder} is a TFDS dataset stored as {kind}, and loadbench reads TFRecords. "
            "Prepare it again with file_format='tfrecord'."
        )
    complete = (folder / "features.json").is_file()
    if not complete:
        notify(f"{folder} has no features.json, so tf.data reads its records without TFDS.")
    # tensorflow-datasets is given local folders only.
    directory = folder if complete and isinstance(folder, Path) else None
    sources = []
    for split, counts in lengths.items():
        stem = f"{info['name']}-{split}.tfrecord"
        paths = [folder / f"{stem}-{n:05}-of-{len(counts):05}" for n in range(len(counts))]
        manifest = manifest_above(paths[0]) if paths else None
        load = partial(_load, paths, counts, directory, split, fields, notify)
        sources.append(
            Source(
                split=SPLIT_NAMES.get(split, split),
                format="tfds",
                path=folder,
                load=load,
                shard_paths=tuple(paths),
                samples=sum(counts),
                lossy=bool(manifest and manifest.lossy),
            )
        )
    return [source for source in sources if source.samples]


def find_records(paths: Sequence[Location], fields: Fields, notify: Notify) -> list[Source]:
    return [
        Source(
            split=split,
            format="tfds",
            path=members[0].parent,
            load=partial(_load, members, None, None, split, fields, notify),
            shard_paths=tuple(members),
        )
        for split, members in group_by_split(paths, notify).items()
    ]


def _load(
    paths: Sequence[Location],
    counts: Sequence[int] | None,
    directory: Path | None,
    split: str,
    fields: Fields,
    notify: Notify,
    limit: int | None,
) -> RecordShards:
    sizes(path for path in paths if isinstance(path, Url))  # A server's refusal says why.
    if missing := [path for path in paths if not path.is_file()]:
        raise UsageError(f"the shard {missing[0]} is missing. Copy or prepare the dataset again.")
    known = dict(zip(paths, counts or (), strict=False))
    shards = leading(paths, lambda p: known[p] if counts else count_records(p), limit)
    if not shards:
        raise UsageError(f"{paths[0]} holds no records. Give TFRecords of labelled images.")
    path = shards[0].path
    peek = list(islice(examples(path), PEEK_SAMPLES))
    image_key, label_key = (
        next((key for key in keys if peek and isinstance(peek[0].get(key), kind)), None)
        for keys, kind in (
            ([fields.image] if fields.image else _IMAGE_KEYS, bytes),
            ([fields.label] if fields.label else _LABEL_KEYS, int),
        )
    )
    if not image_key or not label_key:
        lacking, flag = ("label", "--label-key") if image_key else ("image", "--image-key")
        raise UsageError(
            f"{path} has no {lacking} feature that loadbench recognises. Its features are "
            f"{', '.join(sorted(peek[0] if peek else ()))}. Name the {lacking}'s with {flag}."
        )
    labels = [label for example in peek if isinstance(label := example.get(label_key), int)]
    # By convention, and not by what the first records show, so that all splits agree.
    first_label = int(label_key == "image/class/label" and not fields.label)
    as_stored = "To take them as they are stored, give --label-key image/class/label."
    if first_label and min(labels) == 0:
        raise UsageError(f"{path} has the label 0, where such records count from 1. {as_stored}")
    if first_label:
        notify(f"Labels are taken to count from 1, as in older ImageNet records. {as_stored}")
    if min(labels) < 0:
        raise UsageError(f"the {split} split in {path.parent} has no labels. Use another split.")
    manifest = manifest_above(path)
    if not manifest:
        warn_of_foreign(labels, path, notify)
    names = manifest.classes if manifest else _class_names(path.parent / f"{label_key}.labels.txt")
    return RecordShards(
        shards=shards,
        classes=names or numbered_classes(label - first_label for label in labels),
        directory=directory,
        split=split,
        image_key=image_key,
        label_key=label_key,
        first_label=first_label,
    )


def _class_names(path: Location) -> tuple[str, ...]:
    text = path.read_bytes().decode(errors="replace") if path.is_file() else ""
    return tuple(name for line in text.split("\n") if (name := line.strip()))
