"""`loadbench-manifest.json`: what `loadbench shard` wrote."""

from typing import Literal

from loadbench.schema.base import Frozen
from loadbench.schema.data import ShardFormat

MANIFEST_VERSION = 1


class ShardSettings(Frozen):
    """All that decides the output's bytes, beside the source."""

    formats: tuple[ShardFormat, ...] = ("webdataset", "tfds")
    name: str = "images"
    """The TFDS dataset's name."""
    seed: int = 0
    total_workers: int = 64
    shards: int | None = None
    short_side: int | None = None
    quality: int | None = None
    full_check: bool = False


class StoredFile(Frozen):
    size_bytes: int
    xxh128: str
    """As `xxh128sum` prints it. SHA-256 would take longer than the copy itself."""


class SplitEntry(Frozen):
    samples: int
    shard_samples: tuple[int, ...]
    sources: str
    """The CSV file with each sample's shard, key, label and source path."""
    converted: dict[str, str] = {}
    """Source paths that were re-encoded because some reader would misread them, and why."""
    skipped: dict[str, str] = {}
    """Source paths that were left out, and why."""


class Manifest(Frozen):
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
        converted = sum(len(split.converted) for split in self.splits.values())
        mostly = 2 * converted > sum(split.samples for split in self.splits.values())
        return mostly or bool(self.settings.short_side or self.settings.quality)
