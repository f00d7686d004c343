"""`loadbench-manifest.json`: what `loadbench shard` wrote."""

from typing import Literal

from loadbench.schema import defaults
from loadbench.schema.base import Frozen
from loadbench.schema.data import ShardFormat

MANIFEST_VERSION = 1


class ShardSettings(Frozen):
    """All that decides the output's bytes, beside the source."""

    formats: tuple[ShardFormat, ...] = ("webdataset", "tfds")
    name: str = "images"
    """The TFDS dataset's name."""
    seed: int = defaults.SEED
    total_workers: int = defaults.TOTAL_WORKERS
    """The loader workers on all ranks, among which the shards should divide evenly."""
    shards: int | None = None
    short_side: int | None = None
    quality: int | None = None
    full_check: bool = False


class StoredFile(Frozen):
    """The size and checksum of one file of the output."""

    size_bytes: int
    xxh128: str
    """As `xxh128sum` prints it. SHA-256 would take longer than the copy itself."""


class SplitEntry(Frozen):
    """What became of one split's files."""

    samples: int
    shard_samples: tuple[int, ...]
    sources: str
    """The CSV file with each sample's shard, key, label and source path."""
    converted: dict[str, str] = {}
    """Source paths that were re-encoded because some reader would misread them, and why."""
    skipped: dict[str, str] = {}
    """Source paths that were left out, and why."""


class Manifest(Frozen):
    """A whole conversion: its source, its settings and every file that it wrote."""

    manifest_version: Literal[1] = 1
    source: str
    source_fingerprint: str
    settings: ShardSettings
    classes: tuple[str, ...]
    splits: dict[str, SplitEntry]
    files: dict[str, StoredFile]
    """Every other file of the output, by its relative path."""

    @property
    def lossy(self) -> bool:
        """Whether most images were re-encoded."""
        if self.settings.short_side or self.settings.quality:
            return True
        converted = sum(len(split.converted) for split in self.splits.values())
        samples = sum(split.samples for split in self.splits.values())
        return converted > samples / 2
