"""WebDataset: tar files in which a sample is a run of members, such as KEY.jpg and KEY.cls."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import ClassVar

from loadbench.data import tars
from loadbench.data.index import Span, read_index
from loadbench.data.manifest import is_lossy, manifest_of
from loadbench.data.protocol import DataFormat, Source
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
from loadbench.data.tars import TarSample
from loadbench.remote.failures import RefusedError
from loadbench.remote.url import Location, Url, map_in_threads
from loadbench.schema.data import Format
from loadbench.util.errors import MAX_LISTED, UsageError

SUFFIXES = (".tar", ".tar.gz", ".tgz")
INFO_FILE = "_info.json"
# Labels and their JSON wrappers are small. Larger members are not read in search of one.
MAX_LABEL_BYTES = 1 << 16

_IMAGE_FIELDS = ("jpg", "jpeg", "png", "webp")
_LABEL_FIELDS = ("cls", "label", "class", "cls.txt")
_JSON_LABEL_KEYS = ("label", "cls", "class", "class_id", "target")


@dataclass(frozen=True, kw_only=True)
class TarShards(ShardedSplit):
    """WebDataset tar files.

    Example:
        for fields in data.spans(data.shards[0]):
            offset, size = fields[data.label_key]
    """

    format: ClassVar[Format] = "webdataset"
    image_keys: tuple[str, ...] = ("jpg",)
    """Extensions of the image member, in the files' own letter case; a sample has one of them."""
    label_key: str = "cls"
    label_field: str | None = None
    """The label's key when its member is a JSON object; None when it is a bare decimal."""
    compressed: bool = False

    def read_index(self, shard: Shard) -> bytes:
        index = _index(shard.path)
        require_length(shard, _count_samples(index))
        return index

    def spans(self, shard: Shard) -> list[dict[str, Span]]:
        """List, for each sample of the shard, the offset and size of each of its fields."""
        _heading, *lines = self.read_index(shard).decode().splitlines()
        return [tars.parse_index_line(line) for line in lines]

    def label_of(self, content: bytes) -> int:
        """Parse the label in the content of a sample's label member."""
        return tars.label_of(content, self.label_field)

    def _read_shard(self, path: Location) -> Iterator[tuple[bytes, int]]:
        for sample in tars.tar_samples(path, tars.read_everything):
            images = [sample.fields[key] for key in self.image_keys if key in sample.fields]
            if not images:
                raise KeyError(self.image_keys[0])
            yield images[0].content, self.label_of(sample.fields[self.label_key].content)


class WebDatasetFormat(DataFormat):
    """Finds tar shards, and detects their fields from the first samples."""

    description = "tar shards"

    def is_shard_name(self, name: str) -> bool:
        return name.lower().endswith(SUFFIXES)

    def is_shard_content(self, file: Location) -> bool:
        return tars.is_gzip(file)

    def select_shards(self, folder: Location, files: Sequence[Location]) -> list[Location]:
        shards = set(super().select_shards(folder, files))
        # A web server may serve a folder's files and list none of them.
        may_be_unlisted = isinstance(folder, Url) and not files
        if shards or may_be_unlisted:
            shards.update(_declared_lengths(folder))
        return list(shards)

    def find_in_shards(self, shards: Sequence[Location]) -> list[Source]:
        lengths = _declared_lengths(shards[0].parent)
        lossy = is_lossy(shards[0])
        sources = []
        for split, paths in group_by_split(shards, self.notify).items():
            samples = None
            if all(path in lengths for path in paths):
                samples = sum(lengths[path] for path in paths)
            source = Source(
                split=split,
                format=TarShards.format,
                path=paths[0].parent,
                load=partial(self._load, paths, lengths),
                shard_paths=tuple(paths),
                samples=samples,
                lossy=lossy,
            )
            sources.append(source)
        return sources

    def _load(
        self, paths: Sequence[Location], lengths: dict[Location, int], limit: int | None
    ) -> TarShards:
        def count_samples(path: Location) -> int:
            return lengths.get(path) or _count_samples(_index(path))

        path, samples = _peek(paths)
        _check_grouping(path, samples)
        image_keys = self._detect_image_keys(path, samples)
        label_key, label_field = self._detect_label(path, samples)
        labels = [_read_label(path, sample, label_key, label_field) for sample in samples]
        shards = first_shards(paths, count_samples, limit)
        if manifest := manifest_of(path):
            classes = manifest.classes
        else:
            warn_of_foreign_shards(labels, path, self.notify)
            classes = numbered_classes(labels)
        return TarShards(
            shards=shards,
            classes=classes,
            image_keys=image_keys,
            label_key=label_key,
            label_field=label_field,
            compressed=any(map_in_threads(tars.is_gzip, (shard.path for shard in shards))),
        )

    def _detect_image_keys(self, path: Location, samples: Sequence[TarSample]) -> tuple[str, ...]:
        fields = _field_names(samples)
        if self.fields.image:
            if self.fields.image in fields:
                return (self.fields.image,)
        elif keys := [field for field in fields if _is_image(field)]:
            # Later shards may use another of the usual extensions.
            return (*keys, *(field for field in _IMAGE_FIELDS if field not in keys))
        raise _missing_field_error(path, samples, "image")

    def _detect_label(self, path: Location, samples: Sequence[TarSample]) -> tuple[str, str | None]:
        """Find the member that holds the label, and its key if that member is a JSON object."""
        candidates: list[tuple[str, str | None]]
        if self.fields.label:
            candidates = [(self.fields.label.lower(), None), ("json", self.fields.label)]
        else:
            candidates = [(field, None) for field in _LABEL_FIELDS]
            candidates += [("json", key) for key in _JSON_LABEL_KEYS]
        members = samples[0].fields
        spellings = {field.lower(): field for field in members}
        for lower_field, json_key in candidates:
            with suppress(KeyError, ValueError, TypeError):
                field = spellings[lower_field]
                tars.label_of(members[field].content, json_key)
                return field, json_key
        raise _missing_field_error(path, samples, "label")


def _index(shard: Location) -> bytes:
    return read_index(shard, tars.build_index)


def _count_samples(index: bytes) -> int:
    return index.count(b"\n") - 1  # The first line is a heading.


def _declared_lengths(folder: Location) -> dict[Location, int]:
    """Read the shards that a folder's `_info.json` promises, and their lengths."""
    lengths = {}
    try:
        info = json.loads((folder / INFO_FILE).read_bytes())
        for split in info["splits"].values():
            for name, length in zip(split["filenames"], split["shard_lengths"], strict=True):
                lengths[folder / name] = int(length)
    except (OSError, RefusedError, ValueError, KeyError, TypeError, AttributeError):
        return {}  # The shards are counted instead.
    return lengths


def _peek(paths: Sequence[Location]) -> tuple[Location, list[TarSample]]:
    """Read the first samples, without their images, from the first shard that has any."""
    for path in paths:
        samples = list(islice(tars.tar_samples(path, _may_be_label), PEEK_SAMPLES))
        if samples:
            return path, samples
    raise UsageError(f"{paths[0]} holds no samples. Give shards of KEY.jpg and KEY.cls pairs.")


def _may_be_label(field: str, size_bytes: int) -> bool:
    return size_bytes <= MAX_LABEL_BYTES and not _is_image(field)


def _read_label(path: Location, sample: TarSample, field: str, json_key: str | None) -> int:
    try:
        return tars.label_of(sample.fields[field].content, json_key)
    except (KeyError, ValueError, TypeError):
        raise UsageError(
            f"sample {sample.key!r} in {path} has no class number in .{field}. "
            "Every sample needs one: write the shard again."
        ) from None


def _check_grouping(path: Location, samples: Sequence[TarSample]) -> None:
    """Refuse tars in which no reader would find an image and its label together."""
    fields = _field_names(samples)
    first_members = list(samples[0].fields.values())
    if all(map(_ends_like_image, fields)):
        later_fields = _field_names(islice(tars.tar_samples(path), PEEK_SAMPLES, None))
        if all(map(_ends_like_image, later_fields)):
            raise UsageError(
                f"{path} holds images alone, so it is an archive and not a WebDataset shard. "
                "If each tar is one class, extract them: "
                'for f in *.tar; do mkdir "${f%.tar}" && tar xf "$f" -C "${f%.tar}"; done'
            )
    elif any(map(_ends_like_image, fields)) and not any(map(_is_image, fields)):
        # A real field with a dot, such as "rgb.jpg", recurs. The rest of a key does not.
        fields_vary = len(fields) > 2 * len(first_members)
        if fields_vary or len(samples) == 1:
            raise UsageError(
                f"{path} has dots in its keys, as in {first_members[0].name}, "
                "and readers end a key at its first dot. Write the shards with plain keys."
            )
        return
    if len(samples) > 1 and all(len(sample.fields) == 1 for sample in samples):
        raise UsageError(
            f"in {path}, the members of a sample are not adjacent. "
            "Write the tar sorted by name: tar --sort=name."
        )


def _field_names(samples: Iterable[TarSample]) -> list[str]:
    names: set[str] = set()
    for sample in samples:
        names.update(sample.fields)
    return sorted(names)


def _is_image(field: str) -> bool:
    return field.lower() in _IMAGE_FIELDS


def _ends_like_image(field: str) -> bool:
    return _is_image(field.rpartition(".")[2])


def _missing_field_error(path: Location, samples: Sequence[TarSample], role: str) -> UsageError:
    fields = ", ".join(_field_names(samples)[:MAX_LISTED])
    return UsageError(
        f"{path} has no {role} field that loadbench recognises. Its fields are {fields}. "
        f"Name the {role}'s field with --{role}-key."
    )
