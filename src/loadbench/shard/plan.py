"""Decide which sample goes into which shard."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from loadbench.data.dataset import open_dataset
from loadbench.data.source import Notify
from loadbench.data.splits import ImageFiles
from loadbench.schema.manifest import ShardSettings
from loadbench.util.errors import UsageError

# Long enough for sequential reads, and short enough that shuffling the shards mixes an epoch.
TARGET_SHARD_BYTES = 256 * 10**6
# Below this, opening a shard costs more than reading it.
MIN_SHARD_SAMPLES = 8
_SIZE_SAMPLES = 1000


def folder_splits(source: Path, notify: Notify) -> dict[str, ImageFiles]:
    """Every split of an image folder, indexed with one class map."""
    found = open_dataset([source], notify).sources
    if any(each.format != "folder" for each in found):
        raise UsageError(f"{source} already holds shards. Give a folder of CLASS/IMAGE files.")
    return {each.split: cast(ImageFiles, each.load(None)) for each in found}


def estimate_bytes(files: ImageFiles) -> int:
    """The split's size, from evenly spaced files."""
    sizes = []
    for index in range(0, len(files), max(len(files) // _SIZE_SAMPLES, 1)):
        with suppress(OSError):
            sizes.append(os.path.getsize(files.path(index)))
    return round(sum(sizes) / max(len(sizes), 1) * len(files))


def shard_count(samples: int, size_bytes: int, settings: ShardSettings) -> int:
    """A multiple of all ranks' workers; for a split too small for that, a divisor."""
    if settings.shards:
        return min(settings.shards, samples)
    most = max(samples // MIN_SHARD_SAMPLES, 1)
    if most < settings.total_workers:
        return max(n for n in range(1, most + 1) if settings.total_workers % n == 0)
    rounds = math.ceil(size_bytes / TARGET_SHARD_BYTES / settings.total_workers)
    return settings.total_workers * max(min(rounds, most // settings.total_workers), 1)


def deal(files: ImageFiles, settings: ShardSettings) -> list[NDArray[np.int64]]:
    """Each shard's samples, shuffled across the whole split."""
    # NumPy promises that RandomState's stream never changes, so neither do the shards.
    order = np.random.RandomState(settings.seed).permutation(len(files))
    return np.array_split(order, shard_count(len(files), estimate_bytes(files), settings))
