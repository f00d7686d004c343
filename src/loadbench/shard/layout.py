"""The names and metadata that other tools' readers expect."""

import json
from collections.abc import Mapping, Sequence

from loadbench.data import tfds, webdataset
from loadbench.schema.data import ShardFormat
from loadbench.schema.manifest import ShardSettings

TFDS_VERSION = "1.0.0"
_FEATURES = "tensorflow_datasets.core.features"


def shard_name(
    form: ShardFormat, settings: ShardSettings, split: str, number: int, total: int
) -> str:
    place = f"{number:05}-of-{total:05}"
    if form == "webdataset":
        return f"{split}-{place}.tar"
    return f"{settings.name}/{TFDS_VERSION}/{settings.name}-{split}.tfrecord-{place}"


def metadata(
    form: ShardFormat,
    settings: ShardSettings,
    classes: Sequence[str],
    lengths: Mapping[str, Sequence[int]],
    sizes_bytes: Mapping[str, int],
) -> dict[str, str]:
    """The text of each metadata file, by its relative path."""
    if form == "webdataset":
        return {webdataset.INFO_FILE: _json(_tar_info(settings, lengths))}
    info = {
        "name": settings.name,
        "version": TFDS_VERSION,
        "fileFormat": "tfrecord",
        "supervisedKeys": {"tuple": {"items": [{"featureKey": "image"}, {"featureKey": "label"}]}},
        "splits": [
            {
                "name": split,
                "filepathTemplate": "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}",
                "numBytes": str(sizes_bytes[split]),
                "shardLengths": [str(length) for length in counts],
            }
            for split, counts in lengths.items()
        ],
    }
    folder = f"{settings.name}/{TFDS_VERSION}"
    return {
        f"{folder}/label.labels.txt": "".join(f"{_label_line(name)}\n" for name in classes),
        f"{folder}/features.json": _json(_features(len(classes))),
        f"{folder}/{tfds.INFO_FILE}": _json(info),
    }


def _tar_info(settings: ShardSettings, lengths: Mapping[str, Sequence[int]]) -> object:
    splits = {
        split: {
            "name": split,
            "num_samples": sum(counts),
            "filenames": [
                shard_name("webdataset", settings, split, number, len(counts))
                for number in range(len(counts))
            ],
            "shard_lengths": list(counts),
        }
        for split, counts in lengths.items()
    }
    return {"splits": splits}


def _features(classes: int) -> object:
    image = {"shape": {"dimensions": ["-1", "-1", "3"]}, "dtype": "uint8", "encodingFormat": "jpeg"}
    features = {
        "image": {"pythonClassName": f"{_FEATURES}.image_feature.Image", "image": image},
        "label": {
            "pythonClassName": f"{_FEATURES}.class_label_feature.ClassLabel",
            "classLabel": {"numClasses": str(classes)},
        },
    }
    return {
        "pythonClassName": f"{_FEATURES}.features_dict.FeaturesDict",
        "featuresDict": {"features": features},
    }


def _label_line(name: str) -> str:
    """TFDS reads one UTF-8 name a line and strips it, so a name that would change is quoted."""
    return name if name.isprintable() and name == name.strip() else ascii(name)


def _json(value: object) -> str:
    return json.dumps(value, indent=1) + "\n"
