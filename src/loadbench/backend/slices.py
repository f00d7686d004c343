"""Share samples among ranks and workers exactly, however few or uneven the shards are."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np

from loadbench.backend.contract import Request
from loadbench.data.splits import Shard


@dataclass(frozen=True)
class Slice:
    """`take` consecutive samples of a shard, after its first `skip`."""

    shard: Shard
    skip: int
    take: int


def index_batches(request: Request, epoch: int) -> Iterator[list[int]]:
    """This rank's batches of sample numbers, for data that can be read in any order."""
    samples, size = len(request.data), request.batch_size
    if not request.train:
        own = range(
            samples * request.rank // request.world_size,
            samples * (request.rank + 1) // request.world_size,
        )
        yield from (list(own[start : start + size]) for start in range(0, len(own), size))
        return
    pending = np.empty(0, np.int64)
    for number in count(epoch) if request.cycle else [epoch]:
        order = np.random.RandomState(request.seed_for("order", number)).permutation(samples)
        order = order if request.cycle else order[: samples - request.dropped]
        pending = np.concatenate([pending, order[request.rank % samples :: request.world_size]])
        while len(pending) >= size:
            yield pending[:size].tolist()
            pending = pending[size:]


def share_shards(
    shards: Sequence[Shard], request: Request, epoch: int, readers: int
) -> list[list[Slice]]:
    """What each of this rank's readers reads in an epoch.

    The shards, shuffled for training, form one sequence that is cut into a run per reader. So
    reading stays sequential, and only a run's first shard is entered part-way. A training run
    holds whole batches, unless the request cycles: then no run is empty.
    """
    order = list(shards)
    if request.train:
        random.Random(f"{request.seed}/{epoch}").shuffle(order)
    total = sum(shard.samples for shard in order)
    unit = request.batch_size if request.train and not request.cycle else 1
    units = request.steps * request.world_size if request.train and not request.cycle else total
    first, last = (units * rank // request.world_size for rank in (request.rank, request.rank + 1))
    cuts = [(first + (last - first) * reader // readers) * unit for reader in range(readers + 1)]
    return [
        _cut(order, start, max(stop, start + 1) if request.cycle else stop)
        for start, stop in pairwise(cuts)
    ]


def _cut(shards: Sequence[Shard], start: int, stop: int) -> list[Slice]:
    slices = []
    for shard in shards:
        skip, end = max(start, 0), min(stop, shard.samples)
        if skip < end:
            slices.append(Slice(shard, skip, end - skip))
        start, stop = start - shard.samples, stop - shard.samples
    return slices
