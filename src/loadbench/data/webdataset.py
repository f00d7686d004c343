"""Recognise WebDataset shards and detect their fields."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from loadbench.data.index import count_tar
from loadbench.data.manifest import manifest_above
from loadbench.data.source import Notify, Source, group_by_split, leading, numbered_classes
from loadbench.data.splits import TarShards
from loadbench.data.tars import IMAGE_FIELDS, TarSample, is_gzip, label_of, tar_samples
from loadbench.remote.client import RefusedError
from loadbench.remote.url import Location, Url, side_by_side
from loadbench.util.errors import UsageError

SUFFIXES = (".tar", ".tar.gz", ".tgz")
INFO_FILE = "_info.json"
# Enough to see the fields and the order of the classes, and quick on a network drive.
PEEK_SAMPLES = 256

_LABEL_FIELDS = ("cls", "label", "class", "cls.txt")
_JSON_LABELS = ("label", "cls", "class", "class_id", "target")


@dataclass(frozen=True)
class Fields:
    """The user's own names for a sample's image and label, in place of detection."""

    image: str | None = None
    label: str | None = None


def find_tars(paths: Sequence[Location], fields: Fields, notify: Notify) -> list[Source]:
    counts = _counts(paths[0].parent)
    manifest = manifest_above(paths[0])
    return [
        Source(
            split=split,
            format="webdataset",
            path=members[0].parent,
            load=partial(_load, members, counts, fields, notify),
            shard_paths=tuple(members),
            samples=sum(counts[p] for p in members) if set(members) <= set(counts) else None,
            lossy=bool(manifest and manifest.lossy),
        )
        for split, members in group_by_split(paths, notify).items()
    ]


def listed_tars(folder: Location) -> list[Location]:
    """The shards that a folder's `_info.json` promises."""
    return list(_counts(folder))


def _counts(folder: Location) -> dict[Location, int]:
    try:
        splits = json.loads((folder / INFO_FILE).read_bytes())["splits"].values()
        return {
            folder / name: int(length)
            for split in splits
            for name, length in zip(split["filenames"], split["shard_lengths"], strict=True)
        }
    except (OSError, RefusedError, ValueError, KeyError, TypeError, AttributeError):
        return {}  # The shards are counted instead.


def _load(
    paths: Sequence[Location],
    counts: dict[Location, int],
    fields: Fields,
    notify: Notify,
    limit: int | None,
) -> TarShards:
    peeks = (list(islice(tar_samples(path, contents="labels"), PEEK_SAMPLES)) for path in paths)
    path, peek = next(((p, s) for p, s in zip(paths, peeks, strict=True) if s), (paths[0], []))
    if not peek:
        raise UsageError(f"{path} holds no samples. Give shards of KEY.jpg and KEY.cls pairs.")
    _check_grouping(path, peek)
    found = sorted({field for sample in peek for field in sample.fields})
    images = [f for f in found if f == fields.image or (not fields.image and _is_image(f))]
    label = _find_label(peek[0], fields.label)
    if not images or not label:
        missing, flag = ("label", "--label-key") if images else ("image", "--image-key")
        raise UsageError(
            f"{path} has no {missing} field that loadbench recognises. Its fields are "
            f"{', '.join(found[:12])}. Name the {missing}'s field with {flag}."
        )
    labels = []
    for sample in peek:
        try:
            labels.append(label_of(sample.fields[label[0]].content, label[1]))
        except (KeyError, ValueError, TypeError):
            raise UsageError(
                f"sample {sample.key!r} in {path} has no class number in .{label[0]}. "
                "Every sample needs one: write the shard again."
            ) from None
    shards = leading(paths, lambda p: counts.get(p) or count_tar(p), limit)
    manifest = manifest_above(path)
    if not manifest:
        warn_of_foreign(labels, path, notify)
    # Later shards may use another of the usual extensions.
    usual = [] if fields.image else [f for f in IMAGE_FIELDS if f not in images]
    return TarShards(
        shards=shards,
        classes=manifest.classes if manifest else numbered_classes(labels),
        image_keys=(*images, *usual),
        label_key=label[0],
        label_field=label[1],
        compressed=any(side_by_side(is_gzip, (shard.path for shard in shards))),
    )


def warn_of_foreign(labels: Sequence[int], path: Location, notify: Notify) -> None:
    """What can be amiss with shards that `loadbench shard` did not write."""
    if isinstance(path, Url):
        notify(
            f"The shards in {path.parent} have no index beside them, so each is read in full "
            "once, to build one in the cache."
        )
    # A shuffle of even two classes is in order this long only once in many million times.
    if len(labels) >= 32 and list(labels) == sorted(labels):
        notify(
            f"The samples in {path} are sorted by class, so batches hold few classes and "
            "accuracy suffers. Write the shards shuffled, as `loadbench shard` does."
        )


def _is_image(field: str) -> bool:
    return field.lower() in IMAGE_FIELDS


def _check_grouping(path: Location, peek: Sequence[TarSample]) -> None:
    """Refuse tars in which no reader would find an image and its label together."""
    fields = {field for sample in peek for field in sample.fields}
    if all(_is_image(field.rpartition(".")[2]) for field in fields):
        tail = islice(tar_samples(path), PEEK_SAMPLES, None)
        if all(_is_image(f.rpartition(".")[2]) for sample in tail for f in sample.fields):
            raise UsageError(
                f"{path} holds images alone, so it is an archive and not a WebDataset shard. "
                "If each tar is one class, extract them: "
                'for f in *.tar; do mkdir "${f%.tar}" && tar xf "$f" -C "${f%.tar}"; done'
            )
    elif not any(map(_is_image, fields)) and any(_is_image(f.rpartition(".")[2]) for f in fields):
        if len(fields) > 2 * len(peek[0].fields) or len(peek) == 1:
            raise UsageError(
                f"{path} has dots in its keys, as in {next(iter(peek[0].fields.values())).name}, "
                "and readers end a key at its first dot. Write the shards with plain keys."
            )
        return
    if len(peek) > 1 and all(len(sample.fields) == 1 for sample in peek):
        raise UsageError(
            f"in {path}, the members of a sample are not adjacent. "
            "Write the tar sorted by name: tar --sort=name."
        )


def _find_label(sample: TarSample, wanted: str | None) -> tuple[str, str | None] | None:
    """The member that holds the label, and its key if that member is a JSON object."""
    by_lower = {field.lower(): field for field in sample.fields}
    plain = [(name.lower(), None) for name in ([wanted] if wanted else _LABEL_FIELDS)]
    in_json = [("json", key) for key in ([wanted] if wanted else _JSON_LABELS)]
    for field, key in [*plain, *in_json]:
        with suppress(KeyError, ValueError, TypeError):
            label_of(sample.fields[by_lower[field]].content, key)
            return by_lower[field], key
    return None
