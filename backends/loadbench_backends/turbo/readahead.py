"""Fetch a shuffle buffer's samples in stored order, one buffer ahead of their use."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from itertools import islice

from loadbench_backends.turbo.sources import Sample, Source

# Neighbours that are shuffled as one. Of ImageNet's photographs, about 14 MB.
RUN_SAMPLES = 128

Read = Callable[[Sequence[int]], list[Sample]]
Planned = tuple[list[int], Read]
"""A batch's sample numbers, and the way to get any of them."""


def read_ahead(
    batches: Iterator[list[int]], window: int, source: Source, pool: Executor, readers: int
) -> Iterator[Planned]:
    ready: list[Planned] = []
    while ahead := list(islice(batches, window)):
        read = _start(sorted({index for batch in ahead for index in batch}), source, pool, readers)
        yield from ready
        ready = [(batch, read) for batch in ahead]
    yield from ready


def _start(indices: list[int], source: Source, pool: Executor, readers: int) -> Read:
    places: dict[int, tuple[Future[list[Sample]], int]] = {}
    length = min(RUN_SAMPLES, -(-len(indices) // readers))  # Work for every reader.
    for start in range(0, len(indices), length):
        run = indices[start : start + length]
        future = pool.submit(source.read, run)
        places |= {index: (future, at) for at, index in enumerate(run)}
    return lambda wanted: [future.result()[at] for future, at in map(places.__getitem__, wanted)]
