"""A split that has been recognised but not yet indexed."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from loadbench.data.splits import Shard, Split
from loadbench.remote.url import Location, side_by_side
from loadbench.schema.data import Format

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "eval": "validation",
    "dev": "validation",
    "test": "test",
    "testing": "test",
}

Notify = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class Source:
    split: str
    format: Format
    path: Location
    """The folder that holds it."""
    load: Callable[[int | None], Split]
    """Index it. Given a limit, shards stop at the first that brings the count up to it."""
    shard_paths: tuple[Location, ...] = ()
    samples: int | None = None
    """The whole split's count, where metadata gives it."""
    lossy: bool = False
    """Whether its images were resized or re-encoded."""


def group_by_split(paths: Iterable[Location], notify: Notify) -> dict[str, list[Location]]:
    """Sort shards into splits by a word in their names, or else by their folder's name."""
    groups: dict[str, list[Location]] = {}
    for path in sorted(paths):
        words = [path.parent.name.lower(), *re.findall("[a-z]+", path.name.lower())]
        named = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
        groups.setdefault(named[-1] if named else "", []).append(path)
    if unnamed := groups.pop("", None):
        if "train" in groups:
            notify(f"Left out shards that name no split: {len(unnamed):,}, such as {unnamed[0]}.")
        groups.setdefault("train", unnamed)
    return groups


def leading(
    paths: Sequence[Location], count: Callable[[Location], int], limit: int | None
) -> tuple[Shard, ...]:
    """The first shards that hold `limit` samples, without the empty ones."""
    taken, samples = [], 0
    counts = side_by_side(count, paths) if limit is None else map(count, paths)
    for shard in map(Shard, paths, counts):
        if shard.samples:
            taken.append(shard)
            samples += shard.samples
        if limit is not None and samples >= limit:
            break
    return tuple(taken)


def numbered_classes(labels: Iterable[int]) -> tuple[str, ...]:
    """Names for shards that store none."""
    return tuple(map(str, range(max(labels) + 1)))
