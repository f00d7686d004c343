"""Share samples among ranks and workers exactly, however few or uneven the shards are."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np

from loadbench.backend.contract import Request
from loadbench.backend.recipe import SHUFFLE_SAMPLES
from loadbench.data.splits import Shard


@dataclass(frozen=True)
class Slice:
    """`take` consecutive samples of a shard, after its first `skip`."""

    shard: Shard
    skip: int
    take: int


def index_batches(request: Request, epoch: int, run: int = 1) -> Iterator[list[int]]:
    """This rank's batches of sample numbers, for data that can be read in any order.

    With a `run` above 1, runs of that many neighbours are shuffled, and then the samples within
    each `window_batches`. Those batches can then be fetched in a few long reads.
    """
    size, own = request.batch_size, request.own_range
    if not request.train:
        yield from (list(own[start : start + size]) for start in range(0, len(own), size))
        return
    pending = np.empty(0, np.int64)
    for number in count(epoch) if request.cycle else [epoch]:
        rng, samples = np.random.RandomState(request.seed_for("order", number)), len(request.data)
        order = (run * rng.permutation(-(-samples // run))[:, None] + np.arange(run)).ravel()
        # Turning the numbers moves the runs' edges from epoch to epoch.
        order = (order[order < samples][own.start : own.stop] + rng.randint(samples)) % samples
        window = window_batches(request) * size
        for start in range(0, len(order) if run > 1 else 0, window):
            rng.shuffle(order[start : start + window])
        pending = np.concatenate([pending, order])
        while len(pending) >= size:
            yield pending[:size].tolist()
            pending = pending[size:]


def window_batches(request: Request) -> int:
    """The batches that make up one shuffle buffer."""
    return -(-SHUFFLE_SAMPLES // request.batch_size)


def share_shards(
    shards: Sequence[Shard], request: Request, epoch: int, readers: int
) -> list[list[Slice]]:
    """What each of this rank's readers reads in an epoch.

    The shards, shuffled for training, form one sequence that is cut into a run per reader. So
    reading stays sequential, and only a run's first shard is entered part-way. The cuts fall
    between batches, unless the request cycles: then no run is empty.
    """
    order, own = list(shards), request.own_range
    if request.train:
        random.Random(request.seed_for("order", epoch)).shuffle(order)
    unit = 1 if request.cycle else request.batch_size
    units = -(-len(own) // unit)
    cuts = [min(own.start + units * n // readers * unit, own.stop) for n in range(readers + 1)]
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
