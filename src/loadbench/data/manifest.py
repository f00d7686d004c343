"""The manifest: what `loadbench shard` wrote. It is written last, and marks a whole output."""

import json
from functools import lru_cache
from typing import Literal

from pydantic import ValidationError

from loadbench.errors import LoadbenchError
from loadbench.remote.url import Location, version
from loadbench.schema.base import Frozen
from loadbench.schema.data import ShardFormat

MANIFEST_FILE = "loadbench-manifest.json"
MANIFEST_VERSION = 1
INDEX_FOLDER = "index"
WORK_FOLDER = ".loadbench-unfinished"


class Settings(Frozen):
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
    settings: Settings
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


def read_manifest(folder: Location) -> Manifest:
    path = folder / MANIFEST_FILE
    return _read(path, version(path))


@lru_cache(maxsize=4)
def _read(path: Location, version_of_file: object) -> Manifest:
    try:
        stored = json.loads(path.read_bytes())
        if stored["manifest_version"] > MANIFEST_VERSION:
            raise LoadbenchError(
                f"{path} has manifest version {stored['manifest_version']}, and this loadbench "
                f"reads up to {MANIFEST_VERSION}. Upgrade loadbench."
            )
        stored.pop("sha256", None)
        return Manifest.model_validate(stored)
    except (ValueError, KeyError, TypeError, ValidationError):
        raise LoadbenchError(f"{path} is damaged. Copy or write the shards again.") from None


def manifest_folder(shard: Location) -> Location | None:
    """The output folder that a shard belongs to: its own, or the one above NAME/VERSION."""
    folders = shard.parents[:1] if shard.name.endswith(".tar") else shard.parents[2:3]
    return next((folder for folder in folders if (folder / MANIFEST_FILE).is_file()), None)


def manifest_above(shard: Location) -> Manifest | None:
    folder = manifest_folder(shard)
    return read_manifest(folder) if folder else None
