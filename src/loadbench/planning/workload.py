"""The data that trials read: one bounded subset, in every format that is wanted."""

import glob
import hashlib
import os
import random
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from statistics import median_low
from typing import cast

from loadbench.data import images
from loadbench.data.contents import contents
from loadbench.data.dataset import open_dataset
from loadbench.data.index import index_path
from loadbench.data.sample import sample_set, sample_set_path
from loadbench.data.source import SPLIT_NAMES, Notify, Source
from loadbench.data.splits import ImageFiles, Split
from loadbench.data.storage import file_system
from loadbench.data.webdataset import Fields
from loadbench.planning.subset import moved, staged_copy, usable
from loadbench.remote.url import side_by_side, sizes
from loadbench.schema.data import DataInfo, Format
from loadbench.shard.plan import estimate_bytes
from loadbench.util.cache import cache_dir
from loadbench.util.redact import is_url, redacted

SIZED_IMAGES = 256


@dataclass(frozen=True)
class Workload:
    splits: dict[Format, Split]
    source: Split
    """The data where the user keeps it, for probing that storage."""
    info: DataInfo
    odd_files: dict[str, str]
    """The subset's files that no backend is given, and why."""


class Origin:
    """The user's training data, recognised but not yet read."""

    def __init__(
        self, paths: Sequence[str], fields: Fields, status: Notify, split: str | None = None
    ) -> None:
        self._paths = tuple(
            redacted(path) if is_url(path) else os.path.abspath(os.path.expanduser(path))
            for path in paths
        )
        self._status = status
        self._notes: list[str] = []
        if not paths and not sample_set_path().exists():
            status("Generating the sample set")
        dataset = open_dataset(paths or [sample_set()], self._notes.append, fields)
        self._sources = dataset.split(
            SPLIT_NAMES.get(split or "train", split or ""), exact=bool(split)
        )
        self.remote = dataset.remote
        self.split = next(iter(self._sources.values())).split
        self.other_splits = sorted({source.split for source in dataset.sources} - {self.split})

    @property
    def unread_note(self) -> list[str]:
        """For commands that vouch for the data."""
        others = " and ".join(self.other_splits)
        return (
            [f"Only the {self.split} split was checked. For {others}, give --split."]
            if others
            else []
        )

    @property
    def formats(self) -> set[Format]:
        """What trials can be given. A folder alone is converted to the others."""
        if set(self._sources) == {"folder"}:
            return {"folder", "webdataset", "tfds"}
        return set(self._sources)

    @property
    def own_formats(self) -> set[Format]:
        return set(self._sources)

    def size_bytes(self) -> int:
        """Of the training split; estimated for a folder."""
        source = next(iter(self._sources.values()))
        if source.shard_paths:
            return sum(sizes(path for path in source.shard_paths if path.is_file()))
        self._status("Indexing the data")
        return estimate_bytes(cast(ImageFiles, source.load(None)))

    def prepare(
        self, formats: Collection[Format], *, limit: int, seed: int, scratch: Path | None
    ) -> Workload:
        own = [form for form in self._sources if form in formats] or [next(iter(self._sources))]
        self._status("Indexing the data")
        splits = {form: self._sources[form].load(limit) for form in own}
        for data in splits.values():
            if (
                not isinstance(data, ImageFiles) and data.remote
            ):  # Or the first trial would spend its time limit on this.
                side_by_side(partial(index_path, data), data.shards)
        first = "folder" if "folder" in splits else own[0]
        source, samples = splits[first], _whole_count(self._sources[first], splits[first])
        left_out: dict[str, str] = {}
        lossy = {form for form in own if self._sources[form].lossy}
        convert_s, location = None, self._sources[first].path
        if isinstance(source, ImageFiles):
            self._status("Checking the images")
            chosen = random.Random(seed).sample(range(len(source)), min(limit, len(source)))
            subset, left_out, all_jpeg = usable(source.subset(sorted(chosen)))
            splits["folder"] = subset
            if wanted := set(formats) - set(own):
                location = staged_copy(subset, scratch or cache_dir(), self._status)
                convert_s = float((location / "seconds").read_text()) / len(subset)
                staged = open_dataset([location / "shards"], self._notes.append).split("train")
                splits |= {form: staged[form].load(None) for form in wanted}
                splits["folder"] = moved(subset, location / "folder")
                lossy |= set() if all_jpeg else wanted
        if len(own) > 1:
            self._notes.append(
                "Each format was read where it lies, so the formats may differ in their "
                "samples and their storage."
            )
        measured = splits[first]
        size_bytes = _sizes(measured)
        info = DataInfo(
            paths=self._paths,
            sources={form: _pattern(each) for form, each in self._sources.items()},
            file_system=file_system(self._sources[first].path),
            median_pixels=median_low(pixels) if (pixels := _pixel_counts(measured)) else None,
            max_pixels=max(pixels, default=None),
            lossy_formats=tuple(sorted(lossy)),
            classes=len(source.classes),
            samples=samples,
            size_bytes=round(sum(size_bytes) * samples / len(measured)),
            measured_samples=len(measured),
            measured_bytes=sum(size_bytes),
            location=str(location),
            fingerprint=hashlib.sha256(f"{measured.fingerprint}{size_bytes}".encode()).hexdigest()[
                :16
            ],
            left_out=Counter(left_out.values()),
            odd_examples={
                path: cause for cause, path in {c: p for p, c in left_out.items()}.items()
            },
            convert_s_per_image=convert_s,
            notes=tuple(dict.fromkeys(self._notes)),
        )
        return Workload(splits, source, info, left_out)


def _pattern(source: Source) -> str:
    if not source.shard_paths:
        return str(source.path)
    names = [path.name for path in source.shard_paths]
    head = _shared_start(names)
    tail = _shared_start([name[len(head) :][::-1] for name in names])[::-1]
    return f"{glob.escape(os.path.join(str(source.path), head))}*{glob.escape(tail)}"


def _shared_start(names: Sequence[str]) -> str:
    columns = takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    return "".join(letters[0] for letters in columns)


def _pixel_counts(data: Split) -> list[int]:
    if isinstance(data, ImageFiles):  # Its first files would all be of one class.
        data = data.subset(range(0, len(data), max(len(data) // SIZED_IMAGES, 1)))
    counts = []
    for _, image, _ in islice(contents(data), 2 * SIZED_IMAGES):
        with suppress(images.BadImage):
            header = images.inspect_image(image)
            counts.append(header.width * header.height)
    return counts


def _whole_count(source: Source, loaded: Split) -> int:
    """The split's samples; estimated from file sizes where only some shards were indexed."""
    if source.samples or isinstance(loaded, ImageFiles):
        return source.samples or len(loaded)
    return round(len(loaded) * sum(sizes(source.shard_paths)) / sum(_sizes(loaded)))


def _sizes(data: Split) -> list[int]:
    if isinstance(data, ImageFiles):
        return list(map(os.path.getsize, data.files()))
    return sizes(shard.path for shard in data.shards)
